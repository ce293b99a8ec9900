"""The job that this process is in: what it was granted, and how a step asks for all of that."""

import functools
import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from ... import _core
from ..._errors import Error
from .notation import cpu_counts, node_names

# srun reads most other SLURM_* and SRUN_* variables as options, and those describe the job's own tasks.
_PASSED_ON = re.compile(
    r"SLURM_(CONF|JOB_?ID|JOB_(?!NODELIST|NUM_NODES)|ARRAY_|SUBMIT_|RESTART_COUNT|CLUSTER_NAME|WORKING_CLUSTER"
    r"|STEPMGR|SPANK_|NETWORK|JWT|SACK_)|SRUN_(CONTAINER|RUNTIME)"
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's interactive shell has such a number
_ANSWER_SECONDS = 30.0


class Job:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = dict(variables)
        needed = "SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE"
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
        if int(self._variables.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) >= _FIRST_SPECIAL_STEP:
            return node
        own = [int(self._variables.get(f"SLURM_{kind}_ON_NODE", 0)) for kind in ("CPUS", "GPUS")]
        return node if own == [self._cpus[node], self._gpus.get(node)] else None

    def steps_for(self, nodes: Sequence[str]) -> list[tuple[list[str], list[str]]]:
        """The nodes of each step, and the srun options that give its one task on each all the GPUs there.

        A step inherits the job's request, which is right only if that was by node. It may not ask for more
        than the job did in the same form, so it uses another.
        """
        counts = set(self._gpus.values())
        if len(counts) > 1:  # SLURM 22.05 takes no other form for these, and deals this one out wrongly
            own = {node: self._gpus.get(node) for node in nodes}
            return [([node], [f"--gpus={count}" if count else "--gres=none"]) for node, count in own.items()]
        count = max(counts, default=0)
        if not count or _gpus_in(self._field("TresPerNode")) == count:
            return [(list(nodes), [])]
        form = "--gres=gpu:" if "gpu" in self._field("TresPerTask") else "--gpus-per-task="
        return [(list(nodes), [f"{form}{count}"])]

    def step_variables(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self._variables.items()
            if not name.startswith(("SLURM_", "SRUN_")) or _PASSED_ON.match(name)
        }

    def kill_steps(self, steps: Sequence[str]) -> None:
        # An array's last task has the array's own id, which to scancel means all of its tasks.
        array = [self._variables.get(f"SLURM_ARRAY_{kind}_ID", "") for kind in ("JOB", "TASK")]
        job = "_".join(array) if all(array) else self.id
        self._ask("scancel", "--quiet", "--signal=KILL", *(f"{job}.{step}" for step in steps))

    @functools.cached_property
    def _gpus(self) -> dict[str, int]:
        """No variable has these. Empty if SLURM does not say."""
        lines = re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", self._record)
        return {node: _gpus_in(resources) for nodes, resources in lines for node in node_names(nodes)}

    @functools.cached_property
    def _record(self) -> str:
        records = re.split(r"(?m)^(?=JobId=)", self._ask("scontrol", "--details", "show", "job", self.id))
        return next((record for record in records if record.startswith(f"JobId={self.id} ")), "")

    def _field(self, name: str) -> str:
        return "".join(re.findall(rf"(?m)^ +{name}=(\S+)", self._record))

    def _ask(self, *command: str) -> str:
        variables = {name: value for name, value in self.step_variables().items() if name[:8] != "SCANCEL_"}
        try:
            done = subprocess.run(
                command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            _core.report(f"could not run {command[0]}: {error}")
            return ""
        return os.fsdecode(done.stdout)


def _gpus_in(resources: str) -> int:
    """As in "gpu:a100:2(IDX:0-1),nic:1" or "gres/gpu:2"."""
    return sum(map(int, re.findall(r"(?:^|[,:/])gpu(?::[^:,(]+)?[:=]([0-9]+)(?=[,(]|$)", resources)))
