"""What a pod's status means, in words: why it has not started, or how it ended."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from shoal._util import timeouts
from shoal._util.words import first_few, time_span

from .this_pod import REPLACED, TERMINATED

if TYPE_CHECKING:
    from .api import Object

JOB_LABEL = "batch.kubernetes.io/job-name"
INDEX = "batch.kubernetes.io/job-completion-index"
FAILURES = "batch.kubernetes.io/job-index-failure-count"
DISRUPTIONS = "batch.kubernetes.io/job-index-ignored-failure-count"
CONTAINER = "kubectl.kubernetes.io/default-container"

_BAD_IMAGE = "InvalidImageName", "ErrImageNeverPull"
_NO_IMAGE = "ErrImagePull", "ImagePullBackOff", *_BAD_IMAGE
_REFUSAL = re.compile(r"not found|manifest unknown|denied|unauthorized|forbidden|no basic auth", re.I)
_ORDINARY = "ContainerCreating", "PodInitializing"
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "was evicted, as when its node is drained",
    "PreemptionByScheduler": "was preempted for a pod of higher priority",
    "DeletionByTaintManager": "was evicted from its node, which is tainted or does not answer",
    "DeletionByPodGC": "was deleted, since its node is gone",
}
_PODS_SHOWN = 3


def conditions_of(one: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in one.get("status", {}).get("conditions") or ()}


class Pod:
    def __init__(self, pod: Object) -> None:
        self._pod, self._status = pod, pod.get("status", {})
        notes = pod["metadata"].get("annotations", {})
        self.name: str = pod["metadata"]["name"]
        self.node: str = pod["spec"].get("nodeName", "")
        self.container: str = notes.get(CONTAINER, "")
        self.index, self.failures, self.disruptions = (
            int(notes.get(key, 0)) for key in (INDEX, FAILURES, DISRUPTIONS)
        )
        own = {one["name"]: one for one in self._status.get("containerStatuses", ())}.get(self.container, {})
        self._state: Object = {} if _never_ran(own) else own.get("state", {})
        self.code: int | None = self._state.get("terminated", {}).get("exitCode")
        self.has_started = "running" in self._state or self.code is not None
        self._is_over = "gone" in pod or self._status.get("phase") in ("Succeeded", "Failed")
        self.has_ended = self._is_over or self.code is not None
        self.is_running = self.has_started and not self.has_ended
        self.could_not_start = self._state.get("terminated", {}).get("reason") == "StartError"
        self.is_deleted = "gone" in pod or "deletionTimestamp" in pod["metadata"]
        self.grace: int = pod["metadata"].get("deletionGracePeriodSeconds", 0)

    @property
    def is_final(self) -> bool:
        """Whether it has ended in a way for which the Job makes no other."""
        return self.fate.startswith("ended") and self.code not in REPLACED

    @property
    def is_held_open(self) -> bool:
        """By a container that a webhook has added, so that the Job never learns of its end."""
        has_others = len(self._pod["spec"]["containers"]) > 1
        return has_others and self.code not in (None, TERMINATED) and not (self._is_over or self.is_deleted)

    @property
    def fate(self) -> str:
        """How it has ended, or is about to. Empty while it is to stay."""
        ended, disruption = (
            self._state.get("terminated", {}),
            conditions_of(self._pod).get("DisruptionTarget"),
        )
        if self._status.get("reason") == "Evicted":
            return f"was evicted: {_one_line(self._status)}"
        if ended.get("reason") == "OOMKilled" and self.code:
            [own] = (one for one in self._pod["spec"]["containers"] if one["name"] == self.container)
            limit = own.get("resources", {}).get("limits", {}).get("memory")
            why = f"it went over its memory limit of {limit}" if limit else "its node ran out of memory"
            return f"was OOMKilled: {why}"
        if disruption and disruption["status"] == "True":
            return _DISRUPTIONS.get(disruption.get("reason", "")) or f"was ended: {_one_line(disruption)}"
        if self.could_not_start:
            if "executable file not found" in (why := _one_line(ended)):
                return f"could not run `shoal`, which its image must have on PATH: {why}"
            return f"could not be started by its node {self.node}: {why}"
        if self.is_deleted:
            return "was deleted"
        if self.code is not None:
            return f"ended with code {self.code}"
        if not self.has_ended:
            return ""
        for first in self._status.get("initContainerStatuses", ()):
            if code := first["state"].get("terminated", {}).get("exitCode"):
                return f"failed, since its init container {first['name']} ended with code {code}"
        return f"failed ({self._status.get('reason', 'no reason is given')}): {_one_line(self._status)}"

    @property
    def last_words(self) -> str:
        """The end of its output, if it failed."""
        return str(self._state.get("terminated", {}).get("message", ""))

    @property
    def obstacle(self) -> str:
        """What keeps it from starting, other than the time that a start takes."""
        if self.has_started or self.fate:
            return ""
        scheduling = conditions_of(self._pod).get("PodScheduled")
        if scheduling and scheduling["status"] == "False":
            return f"cannot be placed: {_one_line(scheduling)}"
        for image, waiting in self._waits():
            if waiting["reason"] in _NO_IMAGE:
                return f"cannot pull the image {image} ({waiting['reason']}): {_one_line(waiting)}"
            if waiting["reason"] not in _ORDINARY:
                return f"cannot start ({waiting['reason']}): {_one_line(waiting)}"
        return ""

    @property
    def has_bad_image(self) -> bool:
        """Other failures of a pull may pass, and stay in the status for as long as the next pull takes."""
        return any(
            waiting["reason"] in _BAD_IMAGE
            or (waiting["reason"] in _NO_IMAGE and _REFUSAL.search(_one_line(waiting).replace(image, "")))
            for image, waiting in self._waits()
        )

    @property
    def is_between_pulls(self) -> bool:
        return any(waiting["reason"] == "ImagePullBackOff" for _, waiting in self._waits())

    def _waits(self) -> list[tuple[str, Object]]:
        every = [*self._status.get("initContainerStatuses", ()), *self._status.get("containerStatuses", ())]
        return [(one["image"], one["state"]["waiting"]) for one in every if _is_waiting(one)]


class Patience:
    """For pods to start. Times are this process's own, since the cluster's clocks may differ from it."""

    def __init__(self, pending_timeout: float) -> None:
        self._limit = pending_timeout
        self._since: dict[str, float] = {}
        self._refused_since: dict[str, float] = {}

    def verdict(self, pods: Iterable[Pod]) -> str:
        """Why to give up, or nothing."""
        late, waited, now = list[Pod](), 0.0, time.monotonic()
        for pod in pods:
            if pod.has_started or pod.fate:
                continue
            if pod.has_bad_image:
                self._refused_since.setdefault(pod.name, now)
            elif not pod.is_between_pulls:  # when some kubelets leave out the cause
                self._refused_since.pop(pod.name, None)
            seconds = now - self._since.setdefault(pod.name, now)
            if seconds >= self._limit or now - self._refused_since.get(pod.name, now) >= timeouts.BAD_IMAGE:
                late.append(pod)
                waited = max(waited, seconds)
        lines = by_cause((pod, pod.obstacle or "has not started") for pod in late)
        return f"after {time_span(waited)}, {'; '.join(lines.values())}" if late else ""


def by_cause(causes: Iterable[tuple[Pod, str]]) -> dict[str, str]:
    """A line for each cause, however many pods have it."""
    names: dict[str, list[str]] = {}
    for pod, cause in sorted(causes, key=lambda pair: pair[0].index):
        if cause:
            names.setdefault(cause, []).append(pod.name)
    return {
        cause: f"pod {', '.join(first_few(some, _PODS_SHOWN))}{' each' * (len(some) > 1)} {cause}"
        for cause, some in names.items()
    }


def _never_ran(container: Object) -> bool:
    """A kubelet gives a code even to a container whose pod ended before it was made."""
    ended = container.get("state", {}).get("terminated", {})
    traces = (
        ended.get("startedAt"),
        ended.get("containerID"),
        *map(container.get, ("containerID", "lastState")),
    )
    return ended.get("reason") == "ContainerStatusUnknown" and not any(traces)


def _is_waiting(container: Object) -> bool:
    return "reason" in container["state"].get("waiting", {})


def _one_line(status: Object) -> str:
    return " ".join(status.get("message", "").split()).removesuffix(".")
