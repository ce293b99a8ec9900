"""Finds the starting model and checks it against the task, in the driver, without loading its weights."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
import safetensors
import transformers

from shoal.recipes import BadInput
from shoal.recipes.grpo._options import DEFAULT_MODEL, FALLBACK_MODEL, Options
from shoal.recipes.grpo._prompt_file import Prompt
from shoal.recipes.grpo._tasks import Task

_NAME_FILE = "base_model.txt"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that is there counts


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: Path
    longest_sequence: int | None = None  # that the task can make, in tokens

    @property
    def portable_name(self) -> str:
        """What finds it from any directory."""
        return str(self.folder) if Path(self.name).expanduser().is_dir() else self.name

    def note_in(self, checkpoint: Path) -> None:
        """So that a resumed run neither falls back to another model nor returns from its fallback."""
        (checkpoint / _NAME_FILE).write_bytes(os.fsencode(self.name))


def noted_in(checkpoint: Path) -> str:
    try:
        return os.fsdecode((checkpoint / _NAME_FILE).read_bytes())
    except OSError as error:
        raise BadInput(f"cannot resume from {checkpoint}: {error}") from None


def find(model: str | None) -> Pretrained:
    """Downloads once, here, so that workers only read a folder. Only the default model has a fallback."""
    if model is not None:
        return _fetch(model)
    try:
        return _fetch(DEFAULT_MODEL)
    except BadInput as error:
        print(f"Falling back to {FALLBACK_MODEL}: {error}", file=sys.stderr)
        return _fetch(FALLBACK_MODEL)


def checked(model: Pretrained, task: Task, options: Options) -> Pretrained:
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
    if not getattr(config.get_text_config(), "num_attention_heads", None):
        raise BadInput(
            f"{model.name} is a {config.model_type} model, which has no attention cache to sample with"
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise BadInput(f"{model.name} has no tokenizer files. Save the tokenizer beside the model")

    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    longest, too_long = 0, []
    for problem in task.train + task.held_out:
        try:
            length = len(encode(tokenizer, problem.prompt, chat=options.chat))
        except Exception as error:  # a chat template can raise anything
            raise BadInput(
                f"{problem.place}: {model.name} cannot take this prompt: {_summary(error)}"
            ) from None
        if not length:
            raise BadInput(f"{problem.place}: the prompt has no tokens for {model.name}")
        longest = max(longest, length + options.max_new_tokens)
        if length + options.max_new_tokens > limit:
            too_long.append((length, problem.place))
    if too_long:
        length, place = max(too_long)
        others = f" ({len(too_long) - 1} more are too long)" if len(too_long) > 1 else ""
        raise BadInput(
            f"{place}: a prompt of {length} tokens and {options.max_new_tokens} new ones exceed the "
            f"{limit} that {model.name} takes{others}. Lower --max-new-tokens or shorten the prompt"
        )
    return replace(model, longest_sequence=longest)


def load_tokenizer(folder: Path) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def encode(tokenizer: transformers.PreTrainedTokenizerBase, prompt: Prompt, *, chat: bool) -> list[int]:
    if isinstance(prompt, str):
        if not (chat and tokenizer.chat_template):
            return list(tokenizer.encode(prompt, verbose=False))
        prompt = [{"role": "user", "content": prompt}]
    if not tokenizer.chat_template:
        raise ValueError("it is a list of messages, and the model has no chat template")
    is_begun = prompt[-1]["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        prompt, add_generation_prompt=not is_begun, continue_final_message=is_begun, tokenize=False
    )
    return list(tokenizer.encode(str(text), add_special_tokens=False, verbose=False))


def _fetch(name: str) -> Pretrained:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return Pretrained(name, folder.resolve())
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
    return Pretrained(name, folder)


def _weight_files(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHT_FILES for file in folder.glob(pattern)]


def _is_causal(config: transformers.PreTrainedConfig) -> bool:
    # Encoders such as BERT have a causal head too, but attend both ways unless `is_decoder` is set.
    kind = type(config)
    encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder and not encoder


def _summary(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
