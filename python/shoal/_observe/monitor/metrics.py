"""A run's figures, for Prometheus."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal._errors import Error

from ..records.runs import Run
from ..records.state import Process
from ..records.status import Phase
from ..records.usage import usage_of
from .health import HealthMonitor, Observation
from .serving import pools_of, queues_of

_FINDINGS = ("died", "hang", "stall", "straggler")

_Family = CounterMetricFamily | GaugeMetricFamily
_Counts = dict[tuple[object, ...], tuple[float, float]]  # each counter's last reading, and its value


class RunCollector(Collector):
    """Labels stop at the mesh, so that a thousand ranks make no more series than two."""

    def __init__(self, run: Run) -> None:
        self._name = run.name
        self._monitor = HealthMonitor(run)
        self._lock = threading.Lock()
        self._counts: _Counts = {}

    def collect(self) -> Iterator[Metric]:
        families = _Families(self._name, self._counts)
        try:
            with self._lock:
                seen = self._monitor.look()
                _add_meshes(families, seen)
                _add_methods(families, seen)
                _add_pools(families, seen)
                _add_queues(families, seen)
                _add_gpus(families, seen)
            is_running = seen.state.condition == "running"
        except (Error, OSError):
            is_running = False
        families.gauge("running", "Whether the run's agent answers.", is_running)
        return iter(families.by_name.values())


class _Families:
    def __init__(self, run: str, counts: _Counts) -> None:
        self._run, self._counts = run, counts
        self.by_name: dict[str, _Family] = {}

    def gauge(self, name: str, meaning: str, value: float, /, **labels: object) -> None:
        self._add(GaugeMetricFamily, name, meaning, value, labels)

    def counter(self, name: str, meaning: str, value: float, /, **labels: object) -> None:
        """A sum falls when a long-ended worker is forgotten, which Prometheus would take for a restart."""
        before, count = self._counts.get(key := (name, *labels.values()), (0, 0))
        self._counts[key] = value, (count := count + max(0, value - before))
        self._add(CounterMetricFamily, name, meaning, count, labels)

    def _add(
        self, kind: type[_Family], name: str, meaning: str, value: float, labels: dict[str, object]
    ) -> None:
        if name not in self.by_name:
            self.by_name[name] = kind(f"shoal_{name}", meaning, labels=["run", *labels])
        texts = (
            str(label).encode(errors="backslashreplace").decode() for label in (self._run, *labels.values())
        )
        self.by_name[name].add_metric(list(texts), float(value))


def _add_meshes(add: _Families, seen: Observation) -> None:
    state = seen.state
    kinds = Counter(finding.kind for finding in seen.findings)
    for kind in _FINDINGS:
        add.gauge("finding", "Whether the dashboard would report one of this kind.", kind in kinds, kind=kind)
    meshes: dict[str, list[Process]] = {"": [state.driver]}
    for worker in state.workers.values():
        meshes.setdefault(worker.mesh, []).append(worker)
    shown = Counter((worker.mesh, worker.phase) for worker in state.shown)
    for mesh, all_ever in meshes.items():
        alive = [process for process in all_ever if not process.has_ended]
        busy = sum(one.busy_seconds if mesh else one.age - one.waited_seconds for one in all_ever)
        add.counter("busy_seconds", "With a call open; for the driver, not waiting.", busy, mesh=mesh)
        add.counter("cpu_seconds", "CPU time.", sum(one.cpu_seconds for one in all_ever), mesh=mesh)
        add.gauge("resident_bytes", "Resident memory.", sum(one.resident_bytes for one in alive), mesh=mesh)
        add.gauge("threads", "Threads.", sum(one.thread_count for one in alive), mesh=mesh)
        if not mesh:
            continue
        add.counter("deaths", "Workers that died.", sum(one.phase == "dead" for one in all_ever), mesh=mesh)
        oldest = max((one.call_seconds for one in alive), default=0)
        add.gauge("open_call_seconds", "How long the oldest running call has taken.", oldest, mesh=mesh)
        for phase in get_args(Phase):
            add.gauge("workers", "Workers, by phase.", shown[mesh, phase], mesh=mesh, phase=phase)


def _add_methods(add: _Families, seen: Observation) -> None:
    for method in seen.methods:
        labels = {"mesh": method.mesh, "method": method.name, "kind": method.kind}
        add.counter("calls", "Finished calls and spans, over all ranks.", method.calls, **labels)
        add.counter("errors", "Those that raised.", method.raised, **labels)
        for stage in "queued", "moving", "running":
            add.counter("call_seconds", "Their time.", getattr(method, stage), **labels, stage=stage)


def _add_pools(add: _Families, seen: Observation) -> None:
    pools = pools_of(seen.state)
    for name in dict.fromkeys(pool.name for pool in pools):
        total = Counter[str]()  # slices of one mesh may be pools of one name
        for pool in pools:
            total.update({key: n for key, n in vars(pool).items() if pool.name == name and type(n) is int})
        add.gauge("pool_size", "The members that it is meant to have.", total["size"], pool=name)
        for phase in "serving", "starting", "leaving":
            add.gauge("pool_members", "Members, by phase.", total[phase], pool=name, phase=phase)
        add.gauge("pool_stuck_members", "Members that are stuck or frozen.", total["stuck"], pool=name)
        for stage in "running", "waiting":
            add.gauge("pool_calls", "Unfinished calls.", total[stage], pool=name, stage=stage)
        add.gauge("pool_keys", "Keys that it keeps.", total["keys"], pool=name)
        add.counter("pool_finished", "Calls that members have ended.", total["finished"], pool=name)
        add.counter("pool_replaced", "Members that were lost.", total["replaced"], pool=name)


def _add_queues(add: _Families, seen: Observation) -> None:
    for queue in queues_of(seen.state):
        name = queue.name
        add.gauge("queue_items", "Items in it.", queue.items, queue=name)
        add.gauge("queue_most_items", "Its limit of items.", queue.most_items, queue=name)
        add.gauge("queue_bytes", "Bytes in it.", queue.bytes, queue=name)
        add.gauge("queue_most_bytes", "Its limit of bytes.", queue.most_bytes, queue=name)
        for kind, waiting in ("put", queue.waiting_puts), ("take", queue.waiting_takes):
            add.gauge("queue_waiting", "Puts and takes that wait.", waiting, queue=name, kind=kind)
        add.counter("queue_put", "Items that were put.", queue.put, queue=name)
        add.counter("queue_taken", "Items that were taken.", queue.taken, queue=name)
        add.counter("queue_lost", "Items that were lost.", queue.lost, queue=name)


def _add_gpus(add: _Families, seen: Observation) -> None:
    for sample in usage_of(seen.run, 1, seen.state.hosts) if seen.state.condition == "running" else ():
        for gpu in sample.gpus:
            labels = {"host": sample.host or seen.run.host, "gpu": gpu.index}
            add.gauge("gpu_busy_ratio", "The share of the time in which a kernel ran.", gpu.busy, **labels)
            add.gauge("gpu_used_bytes", "Memory in use, by any process.", gpu.used_bytes, **labels)
