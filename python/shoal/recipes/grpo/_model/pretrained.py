"""Finds the starting model, and loads its parts."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import transformers

from shoal.recipes import BadInput
from shoal.recipes._output import OPTIONS_FILE
from shoal.recipes.grpo._options import DEFAULT_MODEL

_ADAPTER_CONFIG = "adapter_config.json"
_NAME_FILE = "base_model.txt"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that is there counts


class Limit(NamedTuple):
    tokens: int  # of a prompt with its completion
    reason: str  # follows the model's name in a message


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path
    adapter: Path | None = None  # LoRA adapters to go on from; `folder` then holds their base
    limit: Limit | None = None
    vocabulary: int | None = None  # tokens that it has an embedding for
    longest_sequence: int | None = None  # that the task can make, in tokens

    @property
    def portable_name(self) -> str:
        """What finds it from any directory."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name

    def tokenizer(self) -> Any:
        is_adapters = self.adapter and (self.adapter / "tokenizer_config.json").is_file()
        folder = self.adapter if is_adapters else self.folder
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def model(self, kind: Any = None, /, **settings: Any) -> Any:
        """Without adapters. With `device_map="meta"`, no weight is read."""
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        # Left on, the hub's kernels are downloaded code, and are chosen for inference: with no backward pass.
        return (kind or transformers.AutoModelForCausalLM).from_pretrained(
            self.folder, trust_remote_code=False, use_kernels=False, **settings
        )

    def note_in(self, checkpoint: Path) -> None:
        """So that a resumed run keeps its model, whatever the default is by then."""
        (checkpoint / _NAME_FILE).write_bytes(os.fsencode(self.name))


def noted_in(checkpoint: Path) -> str:
    try:
        return os.fsdecode((checkpoint / _NAME_FILE).read_bytes())
    except OSError as error:
        raise BadInput(f"cannot resume from {checkpoint}: {error}") from None


def find(name: str | None) -> Pretrained:
    """Downloads once, here, so that workers only read a folder."""
    if name is None:
        try:
            return find(DEFAULT_MODEL)
        except BadInput as error:
            advice = "Connect to the Hugging Face hub, or give --model a folder that holds a model"
            raise BadInput(f"cannot get the default model: {error}. {advice}") from None
    folder = _fetch(name)
    if (folder / _NAME_FILE).is_file():
        raise BadInput(f"{name} is a checkpoint. To get its model, resume its run with --resume-step")
    if (folder / OPTIONS_FILE).is_file() and not weight_files(folder):
        raise BadInput(f"{name} is a run's folder. Give --model {Path(name, 'model')}, or --out and --resume")
    if not (folder / _ADAPTER_CONFIG).is_file():
        if not weight_files(folder):
            raise BadInput(f"{name} has no weights: expected model.safetensors or pytorch_model.bin")
        return Pretrained(name, folder)
    if weight_files(folder):
        raise BadInput(f"{name} holds both adapters and a whole model. Give each a folder of its own")
    try:
        base = str(json.loads((folder / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
        return Pretrained(name, _fetch(base), adapter=folder)
    except (ValueError, KeyError, TypeError) as error:
        advice = f"Set base_model_name_or_path in its {_ADAPTER_CONFIG}"
        raise BadInput(f"{name} holds adapters, whose base cannot be had: {error}. {advice}") from None


def weight_files(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]


def summary(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).removesuffix(".")


def _fetch(name: str) -> Path:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder.resolve()
    if not name or folder.exists() or name.startswith(("/", ".", "~")):
        raise BadInput(f"the model {name!r} is not a folder")
    for weights in _WEIGHT_FILES:
        try:
            patterns = [*_SMALL_FILES, "adapter_model.safetensors", weights]
            folder = Path(
                huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
            )
        except Exception as error:  # the hub's own, its HTTP client's or the disk's
            raise BadInput(f"{name} is not a folder, and downloading it failed: {summary(error)}") from error
        if weight_files(folder):
            break
    return folder
