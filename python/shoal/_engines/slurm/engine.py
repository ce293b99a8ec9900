"""The engine itself: the job's nodes are the run's hosts."""

import contextlib
import os
import socket
from collections.abc import Sequence

from shoal import _core
from shoal._errors import Error
from shoal._util import timeouts

from ..engine import Engine, Grant
from ..hosts.host import Host, ThisHost, on_each
from ..hosts.registry import HostRegistry
from ..placement.role import Role
from ..placement.slots import GpuAllocator, Slot
from . import control
from .job import Job, components
from .step import Step


class SlurmEngine(Engine):
    def __init__(self, registry: HostRegistry, srun: Sequence[str]) -> None:
        super().__init__(registry)
        self._parts, self._srun = components(os.environ), srun
        self._job = self._parts[0]
        self._part_of: dict[str, Job] = {}  # by node
        for part in self._parts:
            self._part_of |= {node: part for node in part.nodes if node not in self._part_of}
        self._steps: dict[Host, str] = {}  # the number of the step that each host daemon is in
        hosts: dict[str, Host] = {}
        if (own := self._job.own_node()) and not self._needs_step_here():
            registry.own_host.name = own
            hosts[own] = registry.own_host
        if others := [node for node in self._part_of if node not in hosts]:
            hosts.update(zip(others, self._start(others), strict=True))
        self.hosts = [hosts[node] for node in self._part_of]

    def describe(self) -> str:
        return f"SLURM job {self._job.id}, on {len(self.hosts)} host{'s' * (len(self.hosts) != 1)}"

    def replace(
        self, mesh: str, role: Role, slots: Sequence[Slot], lost: Host, allocator: GpuAllocator
    ) -> Grant:
        gone = [host for host in self.hosts if host.loss]
        for host, is_back in on_each(gone, _is_reachable).items():
            if is_back:
                try:
                    [self.hosts[self.hosts.index(host)]] = self._start([host.name])
                except Error as error:
                    _core.report(f"{host.name} stays lost: {error}")
        return super().replace(mesh, role, slots, lost, allocator)

    def close(self) -> None:
        """A host daemon that is frozen does not end by itself."""
        stuck = [host for host in self._steps if host.loss or host in self.registry.late]
        for part in self._parts:
            if steps := {self._steps[host] for host in stuck if self._part_of[host.name] is part}:
                part.kill_steps(sorted(steps))

    def _needs_step_here(self) -> bool:
        """A container's options must hold on this node too, and Slingshot joins only a step's nodes."""
        return bool(self._srun) or (len(self._part_of) > 1 and "slingshot" in control.setting("SwitchType"))

    def _steps_for(self, nodes: list[str]) -> list[tuple[list[str], list[str]]]:
        return [
            step
            for part in self._parts
            for step in part.steps_for([node for node in nodes if self._part_of[node] is part])
        ]

    def _start(self, nodes: list[str]) -> list[Host]:
        # A preemption's first SIGTERM goes to the job's steps, and the driver is seldom in one.
        join_config, variables = self.registry.join_config(shares_sigterm=True), self._job.step_variables()
        steps: list[Step] = []

        def said(nodes: list[str]) -> str:
            return "\n".join(line for step in steps if {*nodes} & {*step.nodes} for line in step.said(nodes))

        def check(missing: list[str]) -> str:
            for step in steps:
                if failed := step.failed():
                    step.abort()
                    where = f"{', '.join(failed)} in SLURM job {self._job.id}"
                    raise Error(f"srun could not start Shoal on {where}:\n{said(failed) or '  (no output)'}")
            return said(missing)

        with contextlib.ExitStack() as at_end, contextlib.ExitStack() as at_failure:
            for some, options in self._steps_for(nodes):
                steps.append(Step(some, [*options, *self._srun], variables, join_config))
                at_end.callback(steps[-1].detach)
                at_failure.callback(steps[-1].abort)
            hosts = self.registry.admit(nodes, check)
            self._steps.update(on_each(hosts, lambda host: host.run(_step_number)))
            at_failure.pop_all()
        return hosts


def _step_number(host: ThisHost) -> str:
    return os.environ["SLURM_STEP_ID"]


def _is_reachable(host: Host) -> bool:
    """srun would take minutes to find out. A refusal at the old daemon's port also comes from the host."""
    try:
        socket.create_connection(host.listen_address, timeouts.HOST_PROBE).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
