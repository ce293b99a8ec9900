"""The job that this process is in: what it was granted, and how a step asks for all of that."""

import functools
import re
from collections.abc import Mapping, Sequence

from shoal._errors import Error

from . import control
from .notation import cpu_counts, node_names

# srun reads most other SLURM_* and SRUN_* variables as options, and those describe the job's own tasks.
_PASSED_ON = re.compile(
    r"SLURM_(CONF|JOB_?ID|JOB_(?!NODELIST|NUM_NODES)|ARRAY_|SUBMIT_|RESTART_COUNT|CLUSTER_NAME|WORKING_CLUSTER"
    r"|STEPMGR|SPANK_|NETWORK|JWT|SACK_)|SRUN_(CONTAINER|RUNTIME)"
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's interactive shell has such a number


class Job:
    """Or one component of a heterogeneous job, which SLURM keeps as a job of its own."""

    def __init__(self, variables: Mapping[str, str], component: int | None = None) -> None:
        self._variables, self._component = dict(variables), component
        suffix = "" if component is None else f"_HET_GROUP_{component}"
        needed = [f"SLURM_JOB_{name}{suffix}" for name in ("ID", "NODELIST", "CPUS_PER_NODE")]
        if missing := [name for name in needed if not variables.get(name)]:
            raise Error(
                f"the SLURM engine needs an allocation, but {missing[0]} is not set. "
                "Run this program with `shoal submit`, or inside sbatch or salloc."
            )
        if (copies := variables.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
            raise Error(
                f"srun started {copies} copies of this program, and each would be a driver of the whole job. "
                "Run it once, without srun: Shoal starts its own processes on the other nodes. "
                'For a separate run in each task, use shoal.start(engine="local").'
            )
        self.id, nodes, counts = (variables[name] for name in needed)
        self.nodes, cpus = node_names(nodes), cpu_counts(counts)
        if len(cpus) != len(self.nodes):
            raise Error(
                f"SLURM's CPU counts {counts!r} are for {len(cpus)} nodes, but its node list is {nodes!r}"
            )
        self._cpus = dict(zip(self.nodes, cpus, strict=True))

    def own_node(self) -> str | None:
        """The node that this process is on, if it may use all that the job has there."""
        node = self._variables.get("SLURMD_NODENAME", "")
        if node not in self._cpus:
            return None
        if not is_in_step(self._variables):
            return node
        own = [int(self._variables.get(f"SLURM_{kind}_ON_NODE", 0)) for kind in ("CPUS", "GPUS")]
        return node if own == [self._cpus[node], self._gpus.get(node)] else None

    def steps_for(self, nodes: Sequence[str]) -> list[tuple[list[str], list[str]]]:
        """The nodes of each step, and its options for srun."""
        where = [] if self._component is None else [f"--het-group={self._component}"]
        return [(some, [*where, *options]) for some, options in self._by_gpus(nodes)] if nodes else []

    def _by_gpus(self, nodes: Sequence[str]) -> list[tuple[list[str], list[str]]]:
        """Groups of nodes, and the options that give one task on each all the GPUs there.

        A step inherits the job's request, which is right only if that was by node. It may not ask for more
        than the job did in the same form, so it uses another.
        """
        counts = set(self._gpus.values())
        if len(counts) > 1:  # SLURM 22.05 takes no other form for these, and deals this one out wrongly
            own = {node: self._gpus.get(node) for node in nodes}
            return [([node], [f"--gpus={count}" if count else "--gres=none"]) for node, count in own.items()]
        count = max(counts, default=0)
        if not count or _gpus_in(control.field(self._record, "TresPerNode")) == count:
            return [(list(nodes), [])]
        form = "--gres=gpu:" if "gpu" in control.field(self._record, "TresPerTask") else "--gpus-per-task="
        return [(list(nodes), [f"{form}{count}"])]

    def step_variables(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self._variables.items()
            if not name.startswith(("SLURM_", "SRUN_")) or _PASSED_ON.match(name)
        }

    def kill_steps(self, steps: Sequence[str]) -> None:
        """By way of the controller, which may still reach a node that this host cannot."""
        job = control.full_id(self.id)
        control.ask("scancel", "--quiet", "--ctld", "--signal=KILL", *(f"{job}.{step}" for step in steps))

    @functools.cached_property
    def _gpus(self) -> dict[str, int]:
        """No variable has these. Empty if SLURM does not say."""
        lines = re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", self._record)
        return {node: _gpus_in(resources) for nodes, resources in lines for node in node_names(nodes)}

    @functools.cached_property
    def _record(self) -> str:
        return control.record_of(self.id)


def components(variables: Mapping[str, str]) -> list[Job]:
    """A heterogeneous job has several, and any other is one."""
    count = int(variables.get("SLURM_HET_SIZE") or 1)
    return [Job(variables, component) for component in range(count)] if count > 1 else [Job(variables)]


def is_in_step(variables: Mapping[str, str]) -> bool:
    """One that srun started, and not the job's script or shell."""
    return int(variables.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) < _FIRST_SPECIAL_STEP


def _gpus_in(resources: str) -> int:
    """As in "gpu:a100:2(IDX:0-1),nic:1" or "gres/gpu:2"."""
    return sum(map(int, re.findall(r"(?:^|[,:/])gpu(?::[^:,(]+)?[:=]([0-9]+)(?=[,(]|$)", resources)))
