"""Follows a pod's output through breaks, with no line lost or repeated."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from shoal._util import timeouts

from .api import Api, ApiError
from .pods import Pod

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) ")
_OVERLAP_SECONDS = 2  # stdout and stderr are stamped apart, and so may be out of order
_LAST_TRIES = 10


def output_of(api: Api, latest: Callable[[], Pod], complain: Callable[[str], object]) -> Iterator[bytes]:
    """Until the pod has ended. A stream resumes only at a whole second, so the last lines come again."""
    shown: dict[int, Counter[bytes]] = {}  # stamped lines, by second
    failures = 0  # since the pod's end
    was_whole, unended = False, b""  # of the last stream
    while True:
        pod, again = latest(), Counter[bytes]()
        query: dict[str, object] = {"container": pod.container, "follow": True, "timestamps": True}
        if shown:
            since = datetime.fromtimestamp(max(shown) - _OVERLAP_SECONDS, UTC)
            query["sinceTime"] = f"{since:%Y-%m-%dT%H:%M:%SZ}"
            again = sum(shown.values(), again)
        try:
            for line in api.lines(f"pods/{pod.name}/log", **query):
                if not (stamp := _STAMP.match(line)):  # the kubelet's own words
                    complain(line.decode(errors="replace").strip())
                    continue
                was_whole, unended = False, b""
                if not line.endswith(b"\n"):
                    unended = line[stamp.end() :]
                elif again[line]:
                    again[line] -= 1
                else:
                    _note(shown, int(datetime.fromisoformat(stamp[1].decode()).timestamp()), line)
                    yield line[stamp.end() :]
            was_whole = True
            if pod.has_ended:
                break
        except ApiError as error:
            failures += pod.has_ended
            if pod.has_ended and was_whole and error.status in (400, 404):  # its log has gone with it
                break
            # A server that has just started refuses everyone, until it has read its roles.
            if (error.status == 403 and not shown) or failures >= _LAST_TRIES:
                complain(str(error))
                break
            if error.status == 401:  # as while a kubelet cannot check who asks
                complain(str(error))
        time.sleep(timeouts.POD_LOOK * (1 if latest().has_ended and not failures else 5))
    yield unended


def _note(shown: dict[int, Counter[bytes]], second: int, line: bytes) -> None:
    if second not in shown:
        shown[second] = Counter()
        for old in [one for one in shown if one < second - _OVERLAP_SECONDS]:
            del shown[old]
    shown[second][line] += 1
