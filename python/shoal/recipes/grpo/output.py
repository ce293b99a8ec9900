"""The folder for the trained model: claimed before training, and never written over."""

import contextlib
import itertools
from pathlib import Path
from typing import Self

from shoal.recipes import BadInput

_DEFAULT_PARENT = Path("checkpoints")


class Output:
    """The model is saved in `staging`, whose creation also proves the folder writable and marks it taken."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = Path(folder) if folder is not None else _DEFAULT_PARENT
        try:
            if folder is None:
                numbered = (_DEFAULT_PARENT / f"grpo-{number}" for number in itertools.count(1))
                self.folder = next(path for path in numbered if not path.exists())
            self.staging = self.folder / "unfinished"
            self._created = [path for path in (self.staging, *self.staging.parents) if not path.exists()]
            if self.folder.is_file() or (self.folder.is_dir() and any(self.folder.iterdir())):
                raise BadInput(f"{self.folder} already holds something. Give --out a new or empty folder")
            self.staging.mkdir(parents=True)
        except OSError as error:
            raise BadInput(f"cannot write to {self.folder}: {error.strerror}. Choose another --out") from None

    def publish(self) -> Path:
        """Move the saved files into place, unless that would replace any. Returns where they are."""
        files = list(self.staging.iterdir())
        if any((self.folder / file.name).exists() for file in files):
            return self.staging
        for file in files:
            file.rename(self.folder / file.name)
        return self.folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for folder in self._created:
            with contextlib.suppress(OSError):  # only empty folders go
                folder.rmdir()
