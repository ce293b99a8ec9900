"""Finds the starting model and checks it against the task, in the driver, without loading its weights."""

import sys
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import safetensors
import transformers

from shoal.recipes import BadInput
from shoal.recipes.grpo.options import DEFAULT_MODEL, FALLBACK_MODEL, Options
from shoal.recipes.grpo.policy import encode, load_tokenizer
from shoal.recipes.grpo.tasks import Task

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that is there counts


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path


def find(model: str | None) -> Checkpoint:
    """Downloads once, here, so that workers only read a folder. Only the default model has a fallback."""
    if model is not None:
        return _fetch(model)
    try:
        return _fetch(DEFAULT_MODEL)
    except BadInput as error:
        print(f"Falling back to {FALLBACK_MODEL}: {error}", file=sys.stderr)
        return _fetch(FALLBACK_MODEL)


def check(model: Checkpoint, task: Task, options: Options) -> None:
    """Raise `BadInput` unless this is a whole causal model with room for every prompt and its completion."""
    if not (model.folder / "config.json").is_file():
        raise BadInput(f"{model.name} has no config.json, so it is not a transformers model")
    if not _weight_files(model.folder):
        raise BadInput(f"{model.name} has no weights: expected model.safetensors or pytorch_model.bin")
    try:
        config = transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
        tokenizer = load_tokenizer(model.folder)
        for file in model.folder.glob(_WEIGHT_FILES[0]):
            safetensors.safe_open(file, "pt")  # notices a truncated file
    except Exception as error:  # each file format's parser has its own
        raise BadInput(f"cannot load {model.name}: {_summary(error)}") from error
    if not _is_causal(config):
        raise BadInput(f"{model.name} is a {config.model_type} model, not a causal language model")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise BadInput(f"{model.name} has no tokenizer files. Save the tokenizer beside the model")

    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    for problem in task.train + task.held_out:
        length = len(encode(tokenizer, problem.prompt, chat=options.chat))
        if length + options.max_new_tokens > limit:
            where = task.name if problem.line is None else f"{task.name}, line {problem.line}"
            raise BadInput(
                f"{where}: a prompt of {length} tokens and {options.max_new_tokens} new ones exceed the "
                f"{limit} that {model.name} takes. Lower --max-new-tokens or shorten the prompt"
            )


def _fetch(name: str) -> Checkpoint:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return Checkpoint(name, folder.resolve())
    if not name or folder.exists() or name.startswith(("/", ".", "~")):
        raise BadInput(f"--model {name!r} is not a folder")
    for weights in _WEIGHT_FILES:
        try:
            patterns = [*_SMALL_FILES, weights]
            folder = Path(
                huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
            )
        except Exception as error:  # the hub's own, its HTTP client's or the disk's
            raise BadInput(f"{name} is not a folder, and downloading it failed: {_summary(error)}") from error
        if _weight_files(folder):
            break
    return Checkpoint(name, folder)


def _weight_files(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]


def _is_causal(config: transformers.PreTrainedConfig) -> bool:
    # Encoders such as BERT have a causal head too, but attend both ways unless `is_decoder` is set.
    kind = type(config)
    encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder and not encoder


def _summary(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
