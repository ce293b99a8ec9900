"""Makes Ray's nodes hosts of the run, each when it is first used."""

import functools
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal import _core
from shoal._errors import Error
from shoal._runtime import PACKAGE
from shoal._util import timeouts
from shoal._util.variable_names import ROCR

from ..hosts.gpus import Gpus, gpus_of
from ..hosts.host import Host, ThisHost
from ..hosts.registry import HostRegistry, daemon_command
from . import on_node
from .node_environment import NodeEnvironment, drivers_paths
from .nodes import Node

_GUARD = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from shoal._engines.ray import guard; guard.main(*sys.argv[2:])"
)
_HOME = os.path.dirname(PACKAGE)


def answers(questions: Sequence[tuple[Node, Any]], purpose: str, timeout: float) -> list[Any]:
    """Of Ray's tasks on these nodes."""
    began, has_spoken, pending = time.monotonic(), False, [question for _, question in questions]
    while pending := pending and ray.wait(pending, num_returns=len(pending), timeout=0.2)[1]:
        waited = time.monotonic() - began
        late = ", ".join(dict.fromkeys(node.name for node, question in questions if question in pending))
        if waited >= timeout:
            raise Error(f"Ray did not {purpose} on {late} in {waited:.0f} s (join_timeout).")
        if waited >= timeouts.STILL_WAITING and not has_spoken:
            _core.report(f"waiting for Ray to {purpose} on {late}. It may be building a runtime environment.")
            has_spoken = True
    results = []
    for node, question in questions:
        try:
            results.append(ray.get(question))
        except ray.exceptions.RayError as error:
            raise Error(f"Ray could not {purpose} on {node.name}: {error}") from None
    return results


class NodeHosts:
    def __init__(self, registry: HostRegistry) -> None:
        self._registry = registry
        self._hosts: dict[str, Host] = {}  # by node
        self._variables: dict[str, dict[str, str]] = {}  # by node: the raylet's
        self._cpus: dict[str, int] = {}  # by node
        self._launchers: dict[str, Any] = {}  # by node; in a container, the host daemon would end with it
        self._names = {registry.own_host.name}

    def __getitem__(self, node: Node) -> Host:
        return self._hosts[node.id]

    def is_lost(self, node: Node) -> bool:
        """Shoal may know before Ray does."""
        return node.id in self._hosts and bool(self[node].loss)

    def name_of(self, node: Node) -> str:
        return self[node].name if node.id in self._hosts else node.name

    def cpus(self, node: Node) -> float:
        """Ray believes whatever number it was started with."""
        return min(node.resources.get("CPU", 0), self._cpus[node.id])

    def gpus(self, node: Node, granted: Sequence[str]) -> Gpus:
        return self[node].run(_granted_gpus, self._variables[node.id], list(granted))

    def open(self, nodes: Sequence[Node]) -> None:
        new = {node.id: node for node in nodes if node.id not in self._hosts}.values()
        launcher: Any = ray.remote(on_node.DaemonLauncher)
        # Ray sends an actor that needs nothing by way of a random node, and it dies if that one has.
        launchers = [
            launcher.options(
                num_cpus=0, memory=1, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, False)
            ).remote()
            for node in new
        ]
        try:
            self._open(list(zip(new, launchers, strict=True)))
        finally:
            for node, one in zip(new, launchers, strict=True):
                if node.id not in self._launchers:
                    ray.kill(one)

    def close(self) -> None:
        launchers, self._launchers = self._launchers, {}
        if ray.is_initialized():
            for launcher in launchers.values():
                ray.kill(launcher)

    def _open(self, launchers: list[tuple[Node, Any]]) -> None:
        registry = self._registry
        looks = [(node, launcher.look.remote(drivers_paths())) for node, launcher in launchers]
        starts: dict[str, tuple[Node, Any, NodeEnvironment]] = {}  # by name
        for (node, launcher), look in zip(launchers, self._answers(looks), strict=True):
            there = NodeEnvironment(look)
            if registry.own_host not in self._hosts.values() and there.are_the_drivers():
                self._note(node, registry.own_host, there)
            else:
                starts[self._new_name(node)] = node, launcher, there
        if not starts:
            return
        join_config, launches = registry.join_config(preferred=[ray.util.get_node_ip_address()]), []
        for name, (node, launcher, there) in starts.items():
            daemon = daemon_command(name, python=there.python, own_code=there.has_own_code)
            command = [there.python, "-P", "-c", _GUARD, _HOME, *daemon]
            launches.append(
                (node, launcher.launch.remote(command, there.directory, there.for_daemon(), join_config))
            )
        self._answers(launches)

        def check(missing: list[str]) -> str:
            news = self._answers([(starts[name][0], starts[name][1].news.remote()) for name in missing])
            for name, (has_ended, stderr) in zip(missing, news, strict=True):
                if has_ended:
                    raise Error(
                        f"Shoal's host daemon on {name} ended before it joined the run. Its stderr:\n{stderr}"
                    )
            return "\n".join(f"{name}: {text}" for name, (_, text) in zip(missing, news, strict=True) if text)

        for host in registry.admit(list(starts), check):
            node, launcher, there = starts[host.name]
            self._note(node, host, there)
            self._launchers[node.id] = launcher
            launcher.news.remote(wait=True).future().add_done_callback(
                functools.partial(self._report_end, node)
            )

    def _report_end(self, node: Node, news: Future[tuple[bool, str]]) -> None:
        if node.id in self._launchers and news.exception() is None and (stderr := news.result()[1]):
            _core.report(f"the host daemon on {self[node].name} has ended. Its stderr:\n{stderr}")

    def _answers(self, questions: Sequence[tuple[Node, Any]]) -> list[Any]:
        return answers(questions, "start Shoal's host daemon", self._registry.join_timeout)

    def _note(self, node: Node, host: Host, there: NodeEnvironment) -> None:
        host.overrides = there.for_workers()
        self._hosts[node.id], self._variables[node.id] = host, there.variables
        self._cpus[node.id] = there.cpus

    def _new_name(self, node: Node) -> str:
        """Never one that a host daemon has been given, since one that was late may still come."""
        names = itertools.chain([node.name], (f"{node.name}.{number}" for number in itertools.count(2)))
        self._names.add(name := next(name for name in names if name not in self._names))
        return name


def _granted_gpus(_: ThisHost, variables: Mapping[str, str], granted: list[str]) -> Gpus:
    """Ray gives them in no order, by the raylet's mask or else by index."""
    there = gpus_of(variables)
    if there.masks == (ROCR,) and ROCR in variables:  # Ray's names count within this mask
        outer = variables[ROCR].split(",")
        granted = [outer[int(name)].strip() for name in granted]
    places = {name: place for place, name in enumerate(there.names)}
    granted.sort(key=lambda name: (places.get(name, 0), len(name), name))
    return Gpus(tuple(granted), there.masks, " from Ray")
