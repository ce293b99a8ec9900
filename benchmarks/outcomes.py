"""What a trial gives, and how several trials become one figure."""

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median


@dataclass(frozen=True)
class Metric:
    """One row of the table. Less is better."""

    title: str
    unit: str
    rivals: dict[str, float] = field(default_factory=dict)  # target: this many times less than each
    at_most: float | None = None  # target, in `unit`


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "n/a", "missing", "skipped", "failed" or "timed out"
    reason: str = ""
    values: list[float] = field(default_factory=list)
    output: str = ""  # the end of what a trial printed, if it went wrong
    variant: str = ""  # the fastest way, for a system that tried several

    def save(self, path: str) -> None:
        Path(path).write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class Cell:
    status: str
    value: float | None  # the median of `trials`, unless one of them went wrong
    trials: list[float]
    reason: str
    output: str
    variants: list[str]


def failure(error: Exception) -> Outcome:
    """Prints the traceback too, which the runner keeps as the trial's output."""
    traceback.print_exception(error)
    summary = str(error).strip().partition("\n")[0]
    return Outcome("failed", f"{type(error).__name__}: {summary}")


@contextlib.contextmanager
def saving_failure(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure(error).save(path)


def cell_of(outcomes: list[Outcome], index: int) -> Cell:
    trials = [outcome.values[index] for outcome in outcomes if outcome.status == "ok"]
    last = outcomes[-1]
    value = median(trials) if last.status == "ok" else None
    variants = [outcome.variant for outcome in outcomes if outcome.variant]
    return Cell(last.status, value, trials, last.reason, last.output, variants)


def take_turns(
    run: Callable[[str, str], Outcome], workload: str, systems: list[str], trials: int
) -> dict[str, list[Outcome]]:
    outcomes: dict[str, list[Outcome]] = {system: [] for system in systems}
    # Systems take turns, so that drift in the machine's speed falls on all alike.
    for trial in range(trials):
        for system, earlier in outcomes.items():
            if earlier and earlier[-1].status != "ok":
                continue
            outcome = run(system, workload)
            earlier.append(outcome)
            detail = " ".join(f"{value:.4g}" for value in outcome.values) or outcome.status
            print(f"{workload} {trial + 1}/{trials} {system}: {detail}", file=sys.stderr)
            if outcome.output:
                print(outcome.output, file=sys.stderr)
    return outcomes
