"""Reads a trainers' checkpoint without running code from it, which torch's own reader would."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

from shoal.recipes import BadInput
from shoal.recipes.grpo._model.pretrained import summary

# All that describes tensors. Not `BytesStorageMetadata`, whose items torch would unpickle in turn.
_PLAIN_DATA = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


def read_index(folder: Path) -> Metadata:
    """Where each tensor's pieces are."""
    try:
        with (folder / ".metadata").open("rb") as file:
            index = _Unpickler(file).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise _unusable(folder, error) from None
    if not isinstance(index, Metadata):
        raise _unusable(folder, ValueError(".metadata is not a checkpoint's index"))
    return index


def load(state: dict[str, Any], folder: Path) -> None:
    """Fill in the tensors of `state`. Torch reads each with `weights_only`."""
    try:
        state_dict_loader.load(state, storage_reader=_CheckpointReader(folder))
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise _unusable(folder, cause) from None


class _CheckpointReader(FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_index(Path(self.path))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath":  # where it was written; the class's module depends on Python's version
            return Path
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f".metadata holds {module}.{name}, which could run code")
        return super().find_class(module, name)


def _unusable(folder: Path, error: BaseException) -> BadInput:
    return BadInput(f"cannot resume from {folder}: {summary(error)}. --resume-step picks another checkpoint")
