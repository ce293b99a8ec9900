"""Places a mesh on GPUs that no other run has, where no scheduler sees to that."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence

from shoal import _core
from shoal._errors import HostLost, PlacementError
from shoal._util import timeouts

from ..hosts.host import Host, on_each
from . import claims
from .slots import GpuAllocator, Others, Slot, gpus_by_host, held_in_words

SHARING = "SHOAL_SHARE_GPUS"

_TRIES = 20
_ADVICE = (
    f"`shoal ps` lists your runs. To share GPUs with another, list them, as in gpus=[0], or set {SHARING}=1."
)

Hosts = Callable[[], Sequence[Host]]
Choice = Callable[[Sequence[Host], GpuAllocator], list[Slot]]


class GpuClaims:
    """One run's."""

    def __init__(self, run: str, name: str) -> None:
        self._run, self._name = run, name
        self._numbers = itertools.count()

    def claim(
        self, mesh: str, living: Hosts, allocator: GpuAllocator, choose: Choice, is_listed: bool
    ) -> tuple[list[Slot], Callable[[], None]]:
        """Returns the slots, and what gives their GPUs back. GPUs that the user listed may be shared."""
        refusal = f"mesh '{mesh}' chose GPUs that another process has claimed"
        for attempt in range(_TRIES):
            time.sleep(timeouts.GPU_RELEASE / _TRIES if attempt else 0)
            others = on_each(living(), self._held_by_others)
            try:
                slots = choose(living(), allocator if is_listed else allocator.knowing(others))
                shares = is_listed
            except PlacementError as error:
                # This raises in turn if the other runs are not the cause.
                slots, shares = choose(living(), allocator.knowing(others, shares=True)), True
                if not _may_share():
                    refusal = str(error)
                    continue
            claim = claims.Claim(self._run, self._name, mesh, next(self._numbers))
            if release := _take(claim, gpus_by_host(slots), shares):
                _report_sharing(mesh, slots, others)
                return slots, release
        raise PlacementError(f"{refusal}\n  {_ADVICE}")

    def _held_by_others(self, host: Host) -> dict[str, list[str]]:
        try:
            return host.run(claims.held_by_others, self._run, host.gpus().names)
        except HostLost:  # and so it will not be chosen
            return {}


def _take(claim: claims.Claim, wanted: dict[Host, list[str]], shares: bool) -> Callable[[], None] | None:
    """Host by host, so that of two runs that want the same GPUs one gets them all."""
    release, is_whole = functools.partial(_drop, claim, list(wanted)), False
    try:
        is_whole = all(host.run(claims.take, claim, gpus, shares) for host, gpus in wanted.items())
    finally:
        if not is_whole:
            release()
    return release if is_whole else None


def _drop(claim: claims.Claim, hosts: list[Host]) -> None:
    for host in hosts:
        host.tell(claims.drop, claim)


def _may_share() -> bool:
    if (value := os.environ.get(SHARING) or "0") not in ("0", "1"):
        raise ValueError(f"{SHARING} must be 0 or 1, not {value!r}")
    return value == "1"


def _report_sharing(mesh: str, slots: Sequence[Slot], others: Others) -> None:
    for host, gpus in gpus_by_host(slots).items():
        if shared := [(gpu, user) for gpu in gpus for user in others[host].get(gpu, ())]:
            _core.report(f"on {host.name}, mesh '{mesh}' shares {held_in_words(shared)}.")
            return
