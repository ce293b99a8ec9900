"""The child process of one trial: `python -m benchmarks.rollouts.driver SYSTEM WORKLOAD RESULT_FILE`."""

import sys

from benchmarks.outcomes import Outcome, saving_failure
from benchmarks.rollouts import plan, training, turns_on_shoal

_KINDS = {
    "slow": training.measure_slowly,
    "turn": turns_on_shoal.many_open,
    "chat": turns_on_shoal.long_chats,
}


def run(system: str, name: str) -> Outcome:
    if name in plan.TAILS:
        return training.measure(name)
    if system == "shoal":
        kind, _, variant = name.partition("-")
        return _KINDS[kind](variant)
    try:
        from benchmarks.rollouts import turns_on_ray
    except ModuleNotFoundError as error:
        return Outcome("missing", str(error))
    return turns_on_ray.measure()


def main(system: str, name: str, result_file: str) -> None:
    with saving_failure(result_file):
        run(system, name).save(result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
