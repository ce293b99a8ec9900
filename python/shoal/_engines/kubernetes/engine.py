"""The engine itself: the job's pods are the run's hosts, and it adds some when a mesh needs them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from shoal import _core
from shoal._errors import Error, PlacementError
from shoal._util import timeouts
from shoal._util.words import counted

from ..engine import Engine, Grant
from ..hosts.host import Host
from ..hosts.registry import HostRegistry
from ..placement.role import Role
from ..placement.slots import GpuAllocator, Slot, place, place_again
from . import growth
from .this_pod import this_pod

if TYPE_CHECKING:
    from .pod_hosts import PodHosts


class KubernetesEngine(Engine):
    def __init__(self, registry: HostRegistry) -> None:
        super().__init__(registry)
        own = this_pod()
        if own.number:
            raise Error(f"only a job's first pod can be its driver, and {own.name} is a host's")
        self._settings = own.settings
        registry.own_host.name = own.name
        if own.settings.grace < registry.grace:
            _core.report(
                f"if Kubernetes ends this job, the run will not get its grace of {registry.grace:g} s: "
                f"its pods' terminationGracePeriodSeconds is {own.settings.grace}."
            )
        self._lock = threading.RLock()  # of the job's size
        self._in_use: dict[object, int] = {}  # each grant's highest index
        self._idle: threading.Timer | None = None
        self._pods: PodHosts | None = None
        if own.settings.max_nodes > 1:  # one pod needs neither the API nor its client
            from .pod_hosts import PodHosts

            self._pods = PodHosts(registry, own)
            try:
                self._pods.wait_for(own.settings.nodes, f"the run needs {counted(own.settings.nodes, 'pod')}")
            except BaseException:
                self.close()
                raise

    def describe(self) -> str:
        return f"Kubernetes job {self._settings.job}, on {counted(len(self._living()), 'pod')}"

    def grant(self, mesh: str, role: Role, allocator: GpuAllocator) -> Grant:
        with self._lock:
            if (pods := self._pods) and growth.is_crowded(role, hosts := self.all_hosts()):
                wanted = min(len(hosts) + growth.pods_for_members(role, hosts[0]), self._settings.max_nodes)
                if wanted > pods.size or len(hosts) < pods.size > self._settings.nodes:
                    self._add_pods(pods, mesh, len(hosts) + 1, wanted)
            grant = partial(super().grant, mesh, role, allocator)
            return self._granted(mesh, role, grant, lambda hosts: place(mesh, role, hosts, allocator))

    def replace(
        self, mesh: str, role: Role, slots: Sequence[Slot], lost: Host, allocator: GpuAllocator
    ) -> Grant:
        with self._lock:
            taken = {slot.host for slot in slots}

            def choose(hosts: Sequence[Host]) -> list[Slot]:
                return place_again(mesh, slots, lost, [one for one in hosts if one not in taken], allocator)

            grant = partial(super().replace, mesh, role, slots, lost, allocator)
            return self._granted(mesh, role, grant, choose)

    def all_hosts(self) -> list[Host]:
        if self._pods:
            with self._lock:
                self._pods.admit_arrivals()
        return self._living()

    def cause_of_loss(self, text: str) -> str:
        return self._pods.cause_of_loss(text) if self._pods else ""

    def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self._pods:
            self._pods.close()

    def _living(self) -> list[Host]:
        return self._pods.usable() if self._pods else self.hosts

    def _granted(
        self, mesh: str, role: Role, attempt: Callable[[], Grant], choose: Callable[[Sequence[Host]], object]
    ) -> Grant:
        """Waits for pods that are being replaced, and asks for more, if that would make the mesh fit."""
        if not (pods := self._pods):
            return attempt()
        while True:
            hosts = self.all_hosts()
            if not (more := growth.pods_to_fit(choose, hosts, self._settings.max_nodes)):
                break
            wanted = max(more, growth.pods_for_members(role, hosts[0])) if role.following else more
            self._add_pods(pods, mesh, len(hosts) + more, len(hosts) + wanted)
        try:
            grant = attempt()
        except PlacementError as error:
            if more is None:
                error.add_note(
                    f"  The job may have {counted(self._settings.max_nodes, 'pod')} (--max-nodes)."
                )
            raise

        def release() -> None:
            del self._in_use[release]
            if grant.release:
                grant.release()
            self._shrink_later(pods)

        self._in_use[release] = max(pods.index_of(slot.host) for slot in grant.slots)
        return grant._replace(release=release)

    def _add_pods(self, pods: PodHosts, mesh: str, needed: int, wanted: int) -> None:
        if (size := min(wanted, self._settings.max_nodes)) > pods.size:
            _core.report(f"adding {counted(size - pods.size, 'pod')} to the job, for mesh '{mesh}'.")
            pods.resize(size)
        try:
            pods.wait_for(needed, f"mesh '{mesh}' needs {counted(needed - len(pods.usable()), 'more pod')}")
        finally:
            self._shrink_later(pods)

    def _shrink_later(self, pods: PodHosts) -> None:
        """Not at once, since a pool that replaces a member lets go of its place first."""
        if self._idle:
            self._idle.cancel()
        if pods.size > self._settings.nodes and not self.registry.closed.is_set():
            self._idle = threading.Timer(timeouts.POD_IDLE, self._shrink, [pods])
            self._idle.daemon = True
            self._idle.start()

    def _shrink(self, pods: PodHosts) -> None:
        with self._lock, contextlib.suppress(Error):
            size = max([self._settings.nodes - 1, *list(self._in_use.values())]) + 1
            if (idle := pods.size - size) > 0 and threading.current_thread() is self._idle:
                pods.resize(size)
                _core.report(f"giving back {counted(idle, 'pod')} that no mesh uses.")
