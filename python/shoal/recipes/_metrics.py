"""A run's figures: as JSON Lines, for the dashboard and TensorBoard, and as a plot."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import shoal

STEP_FILES = METRICS_FILE, SAMPLES_FILE, BATCHES_FILE = "metrics.jsonl", "samples.jsonl", "batches.jsonl"
_VERSION = 1

Listener: TypeAlias = Callable[[int, dict[str, float]], object]  # gets a step, and figures of it


def set_aside(log: Path, done: int, into: Path) -> bool:
    """Move the lines of the steps after `done`, if it has any, to a file of that name in `into`."""
    if not log.exists():
        return False
    with log.open("r+b") as file:
        kept = 0
        for line in file:
            if _step_of(line) > done:
                break
            kept += len(line)
        file.seek(kept)
        if rest := file.read():
            into.mkdir(parents=True, exist_ok=True)
            (into / log.name).write_bytes(rest)
            file.truncate(kept)
    return bool(rest)


def _step_of(line: bytes) -> float:
    """Infinite for a line that a kill or a full disk has damaged."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class StepLog:
    """A JSON Lines file whose lines each have a step."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def add(self, step: int, values: Mapping[str, object]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"version": _VERSION, "step": step, **values}, default=str) + "\n")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self._path.open() as file:
            yield from map(json.loads, file)


class Metrics:
    """A context manager, for use inside a run. `done` is the step of the checkpoint that it goes on from."""

    def __init__(self, folder: Path, done: int, listeners: Sequence[Listener] = ()) -> None:
        self._folder, self._listeners = folder, listeners
        self._log = StepLog(folder / METRICS_FILE)
        self._board: Any = self._open_board(done and done + 1)
        for line in self._log:  # so that the curves of a resumed run begin where the first start did
            del line["version"]
            # The bottleneck goes by the seconds, and that start may have had other workers.
            shoal.log(**{name: value for name, value in line.items() if not name.startswith("seconds/")})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Steps go down only after `go_back`. A figure that is not finite is left out, as JSON lacks it."""
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self._log.add(step, finite)
        shoal.log(step, **values)
        for name, value in finite.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        for listener in self._listeners:
            listener(step, dict(finite))

    def go_back(self, done: int) -> None:
        self._board.close()
        self._board = self._open_board(done + 1)

    def has(self, step: int, name: str) -> bool:
        return any(line["step"] == step and name in line for line in self._log)

    def plot(self, name: str, curves: Mapping[str, str]) -> Path:
        """Draw `name`.png. `curves` maps metrics to their labels."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for metric, label in curves.items():
            if points := [(line["step"], line[metric]) for line in self._log if metric in line]:
                marker = "o" if len(points) < 50 else None
                axes.plot(*zip(*points, strict=True), label=label, marker=marker, markersize=4)
        axes.set(xlabel="step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
        path = self._folder / f"{name}.png"
        figure.savefig(path, dpi=120)
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._board.close()

    def _open_board(self, first: int) -> Any:
        """TensorBoard hides what it has of that step and later ones."""
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self._folder / "tensorboard", purge_step=first)
