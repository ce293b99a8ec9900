"""The `checkpoints` folder: what is recorded about each one, and which are kept."""

import contextlib
import json
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput

_RECORD_FILE = "checkpoint.json"
_VERSION = 1
_LATEST_KEPT = 2


@dataclass(frozen=True)
class Record:
    data: str  # a digest of the input
    options: dict[str, Any]
    code: dict[str, str] = field(default_factory=dict)  # a digest of each of the user's source files
    score: float | None = None  # higher is better
    place: dict[str, Any] = field(default_factory=dict)  # in the data, where the step does not tell

    def write(self, folder: Path) -> None:
        (folder / _RECORD_FILE).write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=2) + "\n")


@dataclass(frozen=True)
class Checkpoint:
    step: int  # the last that it includes
    folder: Path  # absolute, for workers

    def record(self) -> Record:
        try:
            saved = json.loads((self.folder / _RECORD_FILE).read_text())
            if saved["version"] != _VERSION:
                raise ValueError(f"its format is version {saved['version']}, from a newer Shoal")
            score = None if saved.get("score") is None else float(saved["score"])
            code, place = dict(saved.get("code", {})), dict(saved.get("place", {}))
            return Record(saved["data"], dict(saved["options"]), code, score, place)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"cannot resume from {self.folder}: {error}") from None


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """The whole ones, in the order of their steps."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("*"))
    found = (Checkpoint(int(name[1]), folder.resolve() / name[0]) for name in names if name)
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def best_checkpoint(folder: Path) -> Checkpoint | None:
    """Of those that were scored in the same way as the latest."""
    series = _series(list_checkpoints(folder))
    return _best(series[-1]) if series else None


def prune(folder: Path) -> None:
    """Keep the last two, and for each version of the user's code its last and its best."""
    checkpoints = list_checkpoints(folder)
    for series in _series(checkpoints):
        for checkpoint in series.keys() - {*checkpoints[-_LATEST_KEPT:], list(series)[-1], _best(series)}:
            shutil.rmtree(checkpoint.folder, ignore_errors=True)
    for path in folder.iterdir():
        if re.fullmatch(r"step-\d+\.(unfinished|replaced)", path.name):
            shutil.rmtree(path, ignore_errors=True)


def _series(checkpoints: list[Checkpoint]) -> list[dict[Checkpoint, float | None]]:
    """Their scores, cut wherever the code or the length changed, since the two sides do not compare."""
    series: list[dict[Checkpoint, float | None]] = []
    last = None
    for checkpoint in checkpoints:
        with contextlib.suppress(BadInput):  # what cannot be read is left alone
            record = checkpoint.record()
            measure = record.code, record.options.get("max_new_tokens")
            if measure != last:
                series.append({})
            series[-1][checkpoint], last = record.score, measure
    return series


def _best(series: dict[Checkpoint, float | None]) -> Checkpoint | None:
    scores = {checkpoint: score for checkpoint, score in series.items() if score is not None}
    return max(scores, key=lambda checkpoint: (scores[checkpoint], checkpoint.step), default=None)
