"""Makes the job's other pods hosts of the run, as they come, and knows what becomes of them."""

import contextlib
import time

from shoal import _core
from shoal._errors import Error, PlacementError
from shoal._util import timeouts
from shoal._util.words import first_few, indented, time_span

from ..hosts.host import Host
from ..hosts.registry import HostRegistry
from . import join_configs
from .api import Api, ApiError, Object
from .pods import JOB_LABEL, Patience, Pod, by_cause
from .this_pod import ThisPod
from .watch import Watch

_PODS_SHOWN = 8


class PodHosts:
    def __init__(self, registry: HostRegistry, own: ThisPod) -> None:
        self._registry, self._own, self._settings = registry, own, own.settings
        self._api = Api.in_pod(own.namespace)
        self.size = own.settings.nodes
        self._pods: dict[str, Pod] = {}
        self._hosts: dict[str, Host] = {}  # by pod; the latest, since one that was cut off joins again
        self._awaited: set[Host] = set()  # for a cause of their loss
        self._watch = Watch(self._api, "pods", self._note, labelSelector=f"{JOB_LABEL}={own.settings.job}")
        with contextlib.ExitStack() as undo:
            undo.callback(self._watch.close)
            self._watch.wait_until_listed()
            if own.settings.max_nodes > self.size:  # an earlier driver may have left it larger
                self._set_size(self.size)
            join_config = registry.join_config(preferred=[own.address], leaves_at_sigterm=True)
            join_configs.publish(self._api, own, registry.folder.run, join_config)
            undo.pop_all()

    def usable(self) -> list[Host]:
        """By index, with the driver's first. A pod that is on its way out gets no new workers."""
        staying = (self._hosts.get(pod.name) for pod in self._staying())
        return [self._registry.own_host, *(host for host in staying if host and not host.loss)]

    def index_of(self, host: Host) -> int:
        return self._pods[host.name].index if host.number else 0

    def admit_arrivals(self) -> None:
        """Only those that have called, since a pod that runs may be cut off."""

        def check(missing: list[str]) -> None:
            if time.monotonic() >= deadline or any(self._pods[name].has_ended for name in missing):
                raise Error(f"{missing[0]} did not finish joining")

        waiting, deadline = self._registry.waiting(), time.monotonic() + self._registry.lost_after
        if names := [pod.name for pod in self._outside() if pod.name in waiting]:
            with contextlib.suppress(Error):  # they are all sent away, and those that can will call again
                self._hosts.update(zip(names, self._registry.admit(names, check), strict=True))

    def wait_for(self, count: int, purpose: str) -> None:
        """Until there are that many hosts. Says what holds them up."""
        began, said = time.monotonic(), set[str]()
        patience, running = Patience(self._settings.pending_timeout), dict[str, float]()
        self.admit_arrivals()
        while (missing := count - len(self.usable())) > 0:
            now, outside = time.monotonic(), self._outside()
            news = by_cause((pod, pod.obstacle) for pod in outside)
            if now - began >= timeouts.STILL_WAITING and not said:
                news = news or {"": "; ".join(self._absences(outside))}
            for cause in news.keys() - said:
                _core.report(f"{purpose}, and waits: {news[cause]}.")
                said.add(cause)
            if verdict := patience.verdict(outside):
                raise PlacementError(f"{purpose}, but {verdict}.")
            started = [pod.name for pod in outside if pod.is_running]
            limit = self._registry.join_timeout
            if late := [name for name in started if now - running.setdefault(name, now) >= limit]:
                raise Error(
                    f"pod {', '.join(first_few(late, _PODS_SHOWN))} runs, but did not join in {limit:g} s "
                    f"(join_timeout). `kubectl logs {late[0]}` says why. A NetworkPolicy must let the job's "
                    "pods reach each other on every TCP port."
                )
            if len(outside) < missing and now - began >= self._settings.pending_timeout:
                why = indented(self._absences(outside))
                raise PlacementError(f"{purpose}, and has waited {time_span(now - began)}:{why}")
            time.sleep(timeouts.POD_LOOK)
            self.admit_arrivals()

    def resize(self, size: int) -> None:
        """Kubernetes removes the pods of the highest indexes."""
        if size != self.size:
            self._set_size(size)

    def cause_of_loss(self, text: str) -> str:
        """The kubelet reports a container's end a moment after its connections have broken."""
        name = next((name for name in list(self._hosts) if f" on {name} was lost with " in text), None)
        if name is None:
            return ""
        deadline = time.monotonic() + timeouts.POD_FATE * (self._hosts[name] not in self._awaited)
        while not self._pods[name].fate and time.monotonic() < deadline:
            time.sleep(timeouts.POD_LOOK / 4)
        self._awaited.add(self._hosts[name])
        return f" Its pod {fate}." if (fate := self._pods[name].fate) else ""

    def close(self) -> None:
        self._watch.close()
        join_configs.withdraw(self._api, self._own, self._registry.folder.run)
        with contextlib.suppress(ApiError):
            self.resize(self._settings.nodes)

    def _set_size(self, size: int) -> None:
        self._api.patch(f"jobs/{self._settings.job}", {"spec": {"parallelism": size, "completions": size}})
        self.size = size

    def _staying(self) -> list[Pod]:
        pods = (pod for pod in list(self._pods.values()) if 0 < pod.index < self.size and not pod.fate)
        return sorted(pods, key=lambda pod: pod.index)

    def _outside(self) -> list[Pod]:
        return [pod for pod in self._staying() if pod.name not in self._hosts or self._hosts[pod.name].loss]

    def _absences(self, outside: list[Pod]) -> list[str]:
        causes = (
            (pod, pod.obstacle or ("has not joined" if pod.is_running else "is starting")) for pod in outside
        )
        lines = list(by_cause(causes).values())
        if unmade := self.size - 1 - len(self._staying()):
            lines.append(
                f"Kubernetes has yet to make or replace {unmade} of the job's pods. "
                f"`kubectl describe job {self._settings.job}` may say why"
            )
        return lines + [str(self._watch.trouble)] * bool(self._watch.trouble)

    def _note(self, changed: Object) -> None:
        pod = Pod(changed)
        before, self._pods[pod.name] = self._pods.get(pod.name), pod
        is_job_ending = self._own.name in self._pods and self._pods[self._own.name].fate
        if before and not before.fate and pod.fate and 0 < pod.index < self.size and not is_job_ending:
            left = f" Its workers have at most {self._settings.grace} s left." * pod.is_running
            _core.report(f"pod {pod.name} {pod.fate}.{left}")
