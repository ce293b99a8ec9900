"""The `--out` folder: claimed before training, held by one run at a time, and with only whole checkpoints."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from shoal.recipes import BadInput, _config
from shoal.recipes._checkpoints import Checkpoint, Record, best_checkpoint, list_checkpoints, prune
from shoal.recipes._console import say
from shoal.recipes._metrics import STEP_FILES, StepLog, set_aside
from shoal.recipes._options import OPTIONS_FILE, Settings, about, flag

__all__ = ["OPTIONS_FILE", "Checkpoint", "Output"]

_CHANGES_FILE = "changes.jsonl"
_RESULTS = "model", "policy"
_UNFINISHED = ".unfinished"


class Output:
    """A context manager. Nothing stays on disk unless `begin` is called, once the input has been checked."""

    def __init__(self, recipe: str, options: Settings) -> None:
        self._options = options
        self._data, self._code = "", dict[str, str]()
        self.folder = options.out or _first_unused(Path("outputs"), f"{recipe}-")
        self._keeps_results = False  # whether an earlier model is one that this run does not improve on
        self._checkpoints = self.folder / "checkpoints"
        self.lock_file = self.folder.absolute() / ".lock"  # there for as long as the run lasts
        try:
            self._created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
            self._refuse_others_files()
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = self.lock_file.open("a")
            self._history = _first_unused(self.folder / "history", "")  # for what this start would overwrite
        except OSError as error:
            raise BadInput(f"cannot write to {self.folder}: {error.strerror}. Choose another --out") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise BadInput(f"another run is writing to {self.folder}. Choose another --out") from None
        except OSError:
            pass  # some cluster file systems have no locks

    @property
    def run_name(self) -> str:
        """For `shoal.start(name=...)`: the folder's own, so that `shoal dashboard NAME` finds the run."""
        name = os.path.basename(os.path.abspath(self.folder))
        return "".join(letter if letter.isprintable() else "?" for letter in name) or "run"

    def resumed(self) -> Checkpoint | None:
        """The checkpoint to go on from, which must be of these settings."""
        kept = {checkpoint.step: checkpoint for checkpoint in list_checkpoints(self._checkpoints)}
        step = self._options.resume_step or max(kept, default=0)
        if not step:
            if any((self.folder / result).exists() for result in _RESULTS):
                raise BadInput(f"{self.folder} holds a finished run with no checkpoint. Choose another --out")
            return None
        if step not in kept:
            steps = ", ".join(map(str, kept)) or "none"
            raise BadInput(f"{self.folder} has no checkpoint of step {step}. It has: {steps}")
        fixed = {setting.name: about(setting) for setting in fields(self._options) if not about(setting).free}
        # A run that is older than an option was made without it.
        former = {name: one.default if one.formerly is None else one.formerly for name, one in fixed.items()}
        saved, now = former | kept[step].record().options, self._values()
        if changes := _changes(saved, {name: value for name, value in now.items() if name in fixed}):
            raise BadInput(f"cannot resume {self.folder} with other settings: {', '.join(changes)}")
        if now.get("steps", step) < step:
            raise BadInput(f"{self.folder} is already at step {step}. Raise --steps")
        return kept[step]

    def latest(self, data: str) -> Checkpoint | None:
        """`resumed`, which must be of this input too. `data` is a digest of it."""
        checkpoint = self.resumed()
        if checkpoint and checkpoint.record().data != data:
            raise BadInput(
                f"cannot resume {self.folder}: its data has changed since the checkpoint, or other rows or "
                "columns of it are used"
            )
        return checkpoint

    def begin(self, data: str, code: Mapping[str, str] = {}) -> Checkpoint | None:
        """Record the options, and return `latest`. `code` has a digest of each of the user's source files."""
        checkpoint = self.latest(data)
        self._data, self._code = data, dict(code)
        if (self.folder / OPTIONS_FILE).exists():
            self._make_way(checkpoint)
        staging = self.folder / (OPTIONS_FILE + _UNFINISHED)
        staging.unlink(missing_ok=True)
        staging.write_text(json.dumps({"version": _config.VERSION, **self._values()}, indent=2) + "\n")
        _sync(staging)
        staging.replace(self.folder / OPTIONS_FILE)
        return checkpoint

    @contextlib.contextmanager
    def checkpoint(
        self, step: int, score: float | None = None, place: Mapping[str, Any] = {}
    ) -> Iterator[Path]:
        """A folder to fill. It becomes a checkpoint once the block has ended without an error."""
        with self.publishing(f"{self._checkpoints.name}/step-{step}") as staging:
            yield staging
            Record(self._data, self._values(), self._code, score, dict(place)).write(staging)
        prune(self._checkpoints)

    def go_back(self, step: int) -> Checkpoint | None:
        """To the last checkpoint, or to the start. What was recorded since moves to the history."""
        history = _first_unused(self.folder / "history", "")
        for log in STEP_FILES:
            set_aside(self.folder / log, step, history)
        return next((one for one in list_checkpoints(self._checkpoints) if one.step == step), None)

    def best(self) -> Checkpoint | None:
        return best_checkpoint(self._checkpoints)

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """An absolute folder to fill, which appears under `name` whole or not at all."""
        final = self.folder.resolve() / name
        staging, replaced = (final.with_name(final.name + end) for end in (_UNFINISHED, ".replaced"))
        for leftover in staging, replaced:
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for path in *staging.rglob("*"), staging:
            _sync(path)
        if final.exists() and self._keeps_results and name in _RESULTS:
            self._move_to_history(final, name)
        elif final.exists():
            final.rename(replaced)
        staging.rename(final)
        _sync(final.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.lock_file.unlink(missing_ok=True)
        self._lock.close()
        for folder in self._created:
            with contextlib.suppress(OSError):  # only empty folders go
                folder.rmdir()

    def _refuse_others_files(self) -> None:
        if (self.folder / OPTIONS_FILE).is_file():
            if not self._options.resume:
                raise BadInput(f"{self.folder} holds a run. Add --resume to go on, or choose another --out")
            return
        leftovers = {self.lock_file.name, OPTIONS_FILE + _UNFINISHED}
        if self.folder.is_file() or (self.folder.is_dir() and set(os.listdir(self.folder)) - leftovers):
            raise BadInput(f"{self.folder} already holds something. Give --out a new or empty folder")

    def _values(self) -> dict[str, Any]:
        return self._options.recorded()

    def _make_way(self, checkpoint: Checkpoint | None) -> None:
        """Say how this start differs from the last, and move what it would overwrite to the history."""
        done = checkpoint.step if checkpoint else 0
        if not checkpoint:
            say(f"{self.folder} has no checkpoint yet, so the run starts from the beginning")
        saved = _config.read_config(self.folder / OPTIONS_FILE, type(self._options))
        changes = _changes(saved, self._values())
        code = checkpoint.record().code if checkpoint else {}
        edited = [f"{file} was edited" for file in code if self._code.get(file) != code[file]]
        if changes or edited:
            say(f"Changed since the last start: {', '.join(edited + changes)}")
            StepLog(self.folder / _CHANGES_FILE).add(done, {"changes": edited + changes})

        later = [other for other in list_checkpoints(self._checkpoints) if other.step > done]
        for other in reversed(later):
            self._move_to_history(other.folder, f"{self._checkpoints.name}/{other.folder.name}")
        redone = [set_aside(self.folder / log, done or -1, self._history) for log in STEP_FILES]
        self._keeps_results = bool(later or edited)
        if changes or any(redone) or self._keeps_results:
            self._history.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / OPTIONS_FILE, self._history / OPTIONS_FILE)
            say(f"What this start replaces is kept in {self._history}")

    def _move_to_history(self, path: Path, name: str) -> None:
        (self._history / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(self._history / name)


def _changes(saved: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    saved = json.loads(json.dumps(saved, default=str))
    changed = (name for name in now if name in saved and saved[name] != now[name])
    return [f"{flag(name)} was {saved[name]} and is {now[name]}" for name in changed]


def _first_unused(folder: Path, prefix: str) -> Path:
    numbered = (folder / f"{prefix}{number}" for number in itertools.count(1))
    return next(path for path in numbered if not path.exists())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
