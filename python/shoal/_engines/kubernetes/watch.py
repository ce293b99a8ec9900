"""A copy of some of the API server's objects, which a thread keeps current through every break."""

import json
import random
import threading
from collections.abc import Callable

from shoal._util import timeouts

from .api import Api, ApiError, Object

_EXPIRED = 410
_STREAM_SECONDS = 300


class Watch:
    """An object that has gone stays as it was last seen, with "gone" set, since it may say why."""

    def __init__(
        self,
        api: Api,
        path: str,
        on_change: Callable[[Object], object] = bool,
        is_wanted: Callable[[Object], bool] = bool,
        **selectors: str,
    ) -> None:
        self.trouble: ApiError | None = None  # while the copy may be behind
        self._api, self._path, self._selectors = api, path, selectors
        self._on_change, self._is_wanted = on_change, is_wanted
        self._objects: dict[str, Object] = {}  # by uid
        self._has_listed, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, name=f"shoal-{path}", daemon=True).start()

    def objects(self) -> list[Object]:
        return list(self._objects.values())

    def wait_until_listed(self) -> None:
        """Outlasts a refusal, since a new permission takes a moment to count."""
        if not self._has_listed.wait(timeouts.SCHEDULER_ANSWER):
            self.close()
            raise self.trouble or ApiError(f"the Kubernetes API server at {self._api.server} does not answer")

    def close(self) -> None:
        """The thread ends at the stream's next event."""
        self._closed.set()

    def _follow(self) -> None:
        version, failures = "", 0
        while not self._closed.is_set():
            try:
                version = version or self._list()
                query = {"resourceVersion": version, "timeoutSeconds": _STREAM_SECONDS, **self._selectors}
                for line in self._api.lines(self._path, watch=True, allowWatchBookmarks=True, **query):
                    if self._closed.is_set():
                        return
                    version, failures, self.trouble = self._take(line), 0, None
            except ApiError as error:
                if error.status == _EXPIRED or failures:  # a list also shows that the trouble is over
                    version = ""
                self.trouble, failures = error if failures else None, failures + 1
            pause = min(timeouts.POD_LOOK * 2 ** min(failures, 10), timeouts.API_RETRY)
            self._closed.wait(pause * random.uniform(0.5, 1))

    def _list(self) -> str:
        answer = self._api.get(self._path, **self._selectors)
        present = {one["metadata"]["uid"] for one in answer["items"]}
        missed = [one for uid, one in self._objects.items() if uid not in present and "gone" not in one]
        for one in [*answer["items"], *(one | {"gone": True} for one in missed)]:
            self._keep(one)
        self.trouble = None
        self._has_listed.set()
        return str(answer["metadata"]["resourceVersion"])

    def _take(self, line: bytes) -> str:
        try:
            event = json.loads(line)
        except ValueError:
            raise ApiError(f"a watch of {self._path} broke off") from None
        kind, one = event["type"], event["object"]
        if kind == "ERROR":
            raise ApiError(one["message"], one["code"])
        if kind != "BOOKMARK":
            self._keep(one | {"gone": True} if kind == "DELETED" else one)
        return str(one["metadata"]["resourceVersion"])

    def _keep(self, one: Object) -> None:
        if self._is_wanted(one):
            self._objects[one["metadata"]["uid"]] = one
            self._on_change(one)
