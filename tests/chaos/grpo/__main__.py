"""Kills the workers and hosts of one asynchronous run of the recipe, then audits what it learnt from."""

import argparse
import contextlib
import random
import time
from collections import defaultdict

import numpy as np
import psutil

from ..command import run_as_program, staged
from ..run import Violation
from . import faults
from .run import Training

LAYOUT = (
    "--trainers=2 --samplers=2 --tool-workers=2 --reward-workers=2 --episode-workers=2 --checkpoint-every=10"
)
HOST_LOSSES = 0.1, 0.4, 0.7  # shares of the time
SETTLED = 0.2  # from then on one worker of each pool is spared, so that a leak in it can show
MOST_GROWTH = 16  # MiB, from the second quarter of that time to the last; in the first, caches fill


class Memory:
    def __init__(self):
        self.spared = {}  # the role, by pid
        self._sizes = defaultdict(list)

    def spare(self, run):
        """Those that share a host with the first trainer, since the other's is lost later."""
        host = run.workers("trainer")[0]["host"]
        for role in faults.POOLS:
            one = max(run.workers(role), key=lambda one: (one["host"] == host, -one["rank"]))
            self.spared[one["pid"]] = role
        self.spared[run.driver.process.pid] = "driver"

    def measure(self):
        for pid, role in self.spared.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._sizes[role].append(psutil.Process(pid).memory_info().rss / 2**20)

    def complaints(self):
        for role, sizes in self._sizes.items():
            quarters = [float(np.median(part)) for part in np.array_split(sizes, min(4, len(sizes)))]
            print(f"{role}: {', '.join(f'{size:.1f}' for size in quarters)} MiB, from {len(sizes)} readings")
            if (growth := quarters[-1] - quarters[:2][-1]) > MOST_GROWTH:
                yield f"memory: the {role} grew by {growth:.1f} MiB"


def strike(run, chance, spared, counts):
    """Up to three faults at once."""
    kinds = chance.sample([*faults.POOLS, "trainer", "resize"], chance.randint(1, 3))
    if "resize" in kinds:
        faults.resize_samplers(run, 5 - len(run.workers("sampler")))
        counts["resize samplers"] += 1
    for role in filter(faults.POOLS.__contains__, kinds):
        time.sleep(chance.uniform(0, 0.2))
        counts[f"kill {role}"] += faults.kill_member(run, role, chance, spared)
    if "trainer" in kinds:
        faults.kill_trainer(run, chance)
        counts["kill trainer"] += 1


def inject(run, stage, options, counts):
    """Gives the complaints."""
    chance, memory, losses = random.Random(options.seed), Memory(), list(HOST_LOSSES) if stage.bed else []
    run.go_on()
    began = time.monotonic()
    while (share := (time.monotonic() - began) / 60 / options.minutes) < 1:
        if losses and share > losses[0]:  # the first takes the batcher and the process group's store too
            faults.kill_host(run, stage, run.workers("trainer")[bool(memory.spared)]["host"])
            counts["kill host"] += 1
            del losses[0]
        else:
            if share > SETTLED and not memory.spared:
                run.preempt_and_resume()
                counts["preempt and resume"] += 1
                run.go_on()
                memory.spare(run)
            strike(run, chance, memory.spared, counts)
        run.go_on(steps=chance.randint(4, 20))
        memory.measure()
    accounts = run.finish()
    print(accounts.summary())
    return [*accounts.complaints(), *memory.complaints()]


def main(arguments=None):
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="by default a new one")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a wait is a hang")
    options = parser.parse_args(arguments)
    with staged(options.seed) as (stage, counts):
        if stage.bed is None:
            print("skipped, for want of root, nft or tc: the loss of hosts")
        flags = [*LAYOUT.split(), *["--hosts=2"] * bool(stage.bed)]
        with contextlib.closing(Training(stage.folder, flags, options.patience, stage.bed and stage)) as run:
            try:
                complaints = inject(run, stage, options, counts)
            except Violation as violation:
                complaints = [str(violation)]
            if complaints:
                print(f"VIOLATION with --seed {options.seed}:", *complaints, sep="\n")
                print("The end of the driver's stderr:", *run.driver.stderr.splitlines()[-60:], sep="\n")
    return int(bool(complaints))


if __name__ == "__main__":
    run_as_program(main)
