"""Strikes pools and queues with seeded faults, several at once, and exits with 1 at the first violation."""

import contextlib
import random
import time

from ..command import command_line, run_as_program, show, staged
from ..run import Violation
from .faults import KINDS
from .ledger import summary
from .run import ServingRun

MOST_AT_ONCE = 4
MOST_BURSTS = 20  # in a run
ON_HOSTS = 0.4  # of the runs


def plan(chance, kinds, has_hosts):
    """A run's place, and its bursts of faults. Only the last burst loses a host, and with its first fault."""

    def draw(loses_a_host, count):
        weights = {name: KINDS[name].weight for name in kinds if KINDS[name].loses_a_host == loses_a_host}
        names = chance.choices(list(weights), list(weights.values()), k=count) if weights else []
        # Three deaths in a row at the start rightly fail a pool.
        return [
            name for at, name in enumerate(names) if name != "kill-starting-member" or name not in names[:at]
        ]

    bursts = [draw(False, chance.randint(1, MOST_AT_ONCE)) for _ in range(chance.randint(1, MOST_BURSTS))]
    if chance.random() >= ON_HOSTS or not has_hosts:
        return "local", bursts
    bursts[-1][:0] = draw(True, 1)
    return "hosts", bursts


def strike(run, chance, burst):
    with contextlib.ExitStack() as under_way:
        for name in burst:
            own = random.Random(chance.random())  # so that timing cannot change later faults
            time.sleep(own.uniform(0, 0.02))
            under_way.enter_context(KINDS[name].strike(run, own))
    run.check_recovery()


def inject(stage, options, counts):
    """Returns whether all went well."""
    number = options.first_run
    while counts.total() < options.faults:
        chance = random.Random(f"{options.seed}/{number}")
        place, bursts = plan(chance, options.kinds, stage.bed is not None)
        moment, before = "the start", counts.total()
        with contextlib.closing(ServingRun(stage, chance.random(), place, options.patience)) as run:
            try:
                run.check_recovery()
                for index, burst in enumerate(bursts, 1):
                    if burst := burst[: options.faults - counts.total()]:
                        moment = f"burst {index}, {' + '.join(burst)}"
                        strike(run, chance, burst)
                        counts.update(burst)
                moment = "the stop and the audit"
                run.stop()
            except Violation as violation:
                print(f"VIOLATION with --seed {options.seed} --first-run {number}, {place}, at {moment}:")
                show(violation, run)
                return False
            print(
                f"run {number}, {place}: {counts.total() - before} faults; {summary(run.ledger)}", flush=True
            )
        number += 1
    return True


def main(arguments=None):
    options = command_line(__package__, __doc__, KINDS).parse_args(arguments)
    with staged(options.seed) as (stage, counts):
        if stage.bed is None:
            print("skipped, for want of root, nft or tc: runs on test hosts")
            if all(KINDS[name].loses_a_host for name in options.kinds):
                return 0
        return 0 if inject(stage, options, counts) else 1


if __name__ == "__main__":
    run_as_program(main)
