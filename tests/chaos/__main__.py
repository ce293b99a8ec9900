"""Injects seeded faults into runs under checked traffic, and exits with 1 at the first violation."""

import contextlib
import random
import time

from .command import command_line, run_as_program, show, staged
from .faults import KINDS, OWN_ROUTES_ONLY
from .run import Run, Violation

MOST_IN_A_RUN = 24
SHARES = {"local": 55, "hosts": 20, "chain": 25}  # of the runs
ROUTES = {"own": 3, "gloo": 1, "nixl": 1}  # the same, for what carries the weights


def plan(chance, kinds, carrier):
    """A run's place, and its faults, of which only the last ends it."""
    shares = {
        place: share
        for place, share in SHARES.items()
        if any(place in kind.places and (place == "local" or kind.needs == "bed") for kind in kinds.values())
    }
    (place,) = chance.choices(list(shares), list(shares.values()))

    def draw(is_last, count):
        weights = {
            name: kind.weight
            for name, kind in kinds.items()
            if kind.is_last == is_last and place in kind.places and not (carrier and name in OWN_ROUTES_ONLY)
        }
        return chance.choices(list(weights), list(weights.values()), k=count) if weights else []

    return place, draw(False, chance.randint(1, MOST_IN_A_RUN)) + draw(True, chance.random() < 0.9)


def inject(stage, kinds, options, counts):
    """Returns whether all went well."""
    number = options.first_run
    while (left := options.faults - counts.total()) > 0:
        chance = random.Random(f"{options.seed}/{number}")
        shares = [ROUTES[route] for route in options.routes]
        (route,) = random.Random(f"{options.seed}/{number}/route").choices(options.routes, shares)
        carrier = "" if route == "own" else route
        place, names = plan(chance, kinds, carrier)
        names, moment, title = names[:left], "the start", f"run {number}, {place}"
        with contextlib.closing(Run(stage, chance.random(), place, options.patience, carrier)) as run:
            try:
                run.check_recovery()
                title += f" at fan-out {run.fanout}" * run.is_on_hosts
                title += f", with {run.options or 'a plain channel'}"
                for index, name in enumerate(names, 1):
                    moment = f"fault {index}, {name}"
                    own = random.Random(chance.random())  # so that timing cannot change later faults
                    time.sleep(own.uniform(0, 0.03))
                    KINDS[name].inject(run, own)
                    if not KINDS[name].is_last:
                        run.check_recovery()
                    counts[name] += 1
                if run.driver.process.poll() is None:
                    moment = "the stop"
                    run.stop()
            except Violation as violation:
                print(title)
                print(f"VIOLATION with --seed {options.seed} --first-run {number}, at {moment}:")
                show(violation, run)
                return False
        print(
            f"{title}: {len(names)} faults, {run.rounds} rounds of traffic",
            flush=True,
        )
        number += 1
    return True


def main(arguments=None):
    parser = command_line(__package__, __doc__, KINDS)
    parser.add_argument(
        "--routes",
        nargs="+",
        choices=ROUTES,
        default=["own", "gloo"],
        help="nixl needs its download",
    )
    options = parser.parse_args(arguments)
    with staged(options.seed) as (stage, counts):
        skipped = [name for name in options.kinds if (need := KINDS[name].needs) and not getattr(stage, need)]
        if skipped:
            print(f"skipped, for want of root, nft, tc or a memory cgroup: {', '.join(skipped)}")
        kinds = {name: KINDS[name] for name in KINDS if name in options.kinds and name not in skipped}
        return 0 if not kinds or inject(stage, kinds, options, counts) else 1


if __name__ == "__main__":
    run_as_program(main)
