"""The `--out` folder: claimed before training, held by one run at a time, and with only whole checkpoints."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from shoal.recipes import BadInput, _config
from shoal.recipes._options import Settings, about, flag

OPTIONS_FILE = "options.json"
_CHECKPOINT_FILE = "checkpoint.json"
_CHECKPOINT_VERSION = 1
_UNFINISHED = ".unfinished"


@dataclass(frozen=True)
class Checkpoint:
    step: int  # the last that it includes
    folder: Path  # absolute, for workers


class Output:
    """A context manager. Nothing stays on disk unless `begin` is called, once the input has been checked."""

    def __init__(self, recipe: str, options: Settings) -> None:
        self._options = options
        self._data = ""
        numbered = (Path("outputs", f"{recipe}-{number}") for number in itertools.count(1))
        self.folder = options.out or next(path for path in numbered if not path.exists())
        self._checkpoints = self.folder / "checkpoints"
        self._lock_file = self.folder / ".lock"
        try:
            self._created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
            self._refuse_others_files()
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock_file.open("w")
        except OSError as error:
            raise BadInput(f"cannot write to {self.folder}: {error.strerror}. Choose another --out") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise BadInput(f"another run is writing to {self.folder}. Choose another --out") from None
        except OSError:
            pass  # some cluster file systems have no locks

    def latest(self, data: str) -> Checkpoint | None:
        """The checkpoint to go on from, which must be of these settings. `data` is a digest of the input."""
        self._data = data
        names = (re.fullmatch(r"step-(\d+)", folder.name) for folder in self._checkpoints.glob("*"))
        step = max((int(name[1]) for name in names if name), default=None)
        if step is None:
            if any((self.folder / result).exists() for result in ("model", "policy")):
                raise BadInput(f"{self.folder} holds a finished run with no checkpoint. Choose another --out")
            return None
        checkpoint = Checkpoint(step, self._checkpoints.resolve() / f"step-{step}")
        self._refuse_changes(checkpoint)
        return checkpoint

    def begin(self, data: str) -> Checkpoint | None:
        """Record the options, and return `latest`."""
        checkpoint = self.latest(data)
        values = {"version": _config.VERSION, **self._values()}
        staging = self.folder / (OPTIONS_FILE + _UNFINISHED)
        staging.write_text(json.dumps(values, indent=2) + "\n")
        _sync(staging)
        staging.replace(self.folder / OPTIONS_FILE)
        return checkpoint

    @contextlib.contextmanager
    def checkpoint(self, step: int) -> Iterator[Path]:
        """A folder to fill. It becomes the only checkpoint once the block has ended without an error."""
        name = f"step-{step}"
        with self.publishing(f"{self._checkpoints.name}/{name}") as staging:
            yield staging
            record = {"version": _CHECKPOINT_VERSION, "data": self._data, "options": self._values()}
            (staging / _CHECKPOINT_FILE).write_text(json.dumps(record, indent=2) + "\n")
        for other in self._checkpoints.iterdir():
            if other.name != name and re.fullmatch(r"step-\d+(\.unfinished|\.replaced)?", other.name):
                shutil.rmtree(other, ignore_errors=True)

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
        if final.exists():
            final.rename(replaced)
        staging.rename(final)
        _sync(final.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._lock_file.unlink(missing_ok=True)
        self._lock.close()
        for folder in self._created:
            with contextlib.suppress(OSError):  # only empty folders go
                folder.rmdir()

    def _refuse_others_files(self) -> None:
        if (self.folder / OPTIONS_FILE).is_file():
            if not self._options.resume:
                raise BadInput(f"{self.folder} holds a run. Add --resume to go on, or choose another --out")
            return
        leftovers = {self._lock_file.name, OPTIONS_FILE + _UNFINISHED}
        if self.folder.is_file() or (self.folder.is_dir() and set(os.listdir(self.folder)) - leftovers):
            raise BadInput(f"{self.folder} already holds something. Give --out a new or empty folder")

    def _values(self) -> dict[str, object]:
        names = (setting.name for setting in fields(self._options) if setting.name not in ("out", "resume"))
        values = {name: getattr(self._options, name) for name in names}
        return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}

    def _refuse_changes(self, checkpoint: Checkpoint) -> None:
        try:
            record = json.loads((checkpoint.folder / _CHECKPOINT_FILE).read_text())
            if record["version"] != _CHECKPOINT_VERSION:
                raise ValueError(f"its format is version {record['version']}, from a newer Shoal")
            saved, data = dict(record["options"]), record["data"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"cannot resume from {checkpoint.folder}: {error}") from None
        now = self._values()
        fixed = (setting.name for setting in fields(self._options) if not about(setting).free)
        changed = [name for name in fixed if name in saved and saved[name] != now[name]]
        if changed:
            changes = ", ".join(f"{flag(name)} was {saved[name]} and is {now[name]}" for name in changed)
            raise BadInput(f"cannot resume {self.folder} with other settings: {changes}")
        if data != self._data:
            raise BadInput(f"cannot resume {self.folder}: its data has changed since the checkpoint")
        steps = now.get("steps")
        if isinstance(steps, int) and steps < checkpoint.step:
            raise BadInput(f"{self.folder} is already at step {checkpoint.step}. Raise --steps")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
