"""Checks in the driver, without reading any weights, that the starting model can be trained rightly."""

import contextlib
import inspect
import typing
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from transformers.modeling_outputs import CausalLMOutput

from shoal.integrations.transformers import context_limit
from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes.grpo._model.pretrained import Limit, Pretrained, summary
from shoal.recipes.grpo._options import Options

_NAMES_SHOWN = 6


def checked(start: Pretrained) -> Pretrained:
    """The model with its limits. Raises `BadInput` unless it is a whole causal model with a cache."""
    name = start.name
    if not (start.folder / "config.json").is_file():
        raise BadInput(f"{name} has no config.json, so it is not a transformers model")
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(start.folder, trust_remote_code=False)
        tokenizer = start.tokenizer()
    if not _is_causal(config):
        raise BadInput(f"{name} is a {config.model_type} model, not a causal language model")
    if not _has_cache(config):
        raise BadInput(f"{name} is a {config.model_type} model, which has no attention cache to sample with")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise BadInput(f"{name} has no tokenizer files. Save the tokenizer beside the model")

    with _loading(name):
        model, found = start.model(device_map="meta", output_loading_info=True, ignore_mismatched_sizes=True)
    _refuse_random(name, found["missing_keys"], [key for key, *_ in found["mismatched_keys"]])
    vocabulary = len(model.get_input_embeddings().weight)
    if start.adapter:
        _check_adapter(name, start.adapter, model)
    limit = context_limit(config)
    return replace(start, vocabulary=vocabulary, limit=Limit(*limit) if limit else None)


def with_adapters_rank(options: Options, start: Pretrained) -> Options:
    """A run that starts from adapters goes on training them."""
    if not start.adapter:
        _check_new_adapters(options, start)
        return options
    import peft

    if options.lora_alpha or options.lora_targets:
        raise BadInput(f"{start.name} holds adapters already. Leave out --lora-alpha and --lora-targets")
    rank = peft.PeftConfig.from_pretrained(start.adapter).r
    if options.lora not in (None, rank):
        raise BadInput(f"{start.name} holds adapters of rank {rank}, not {options.lora}. Leave out --lora")
    return replace(options, lora=rank)


def _check_new_adapters(options: Options, start: Pretrained) -> None:
    if not options.lora and (options.lora_alpha or options.lora_targets or options.merge):
        raise BadInput("--lora-alpha, --lora-targets and --merge are about adapters. Give --lora a rank")
    if not options.lora_layers:
        return
    with _loading(start.name):
        modules = start.model(device_map="meta").named_modules()
    layers = [f".{name}" for name, one in modules if getattr(getattr(one, "weight", None), "ndim", 0) > 1]
    for target in options.lora_layers:  # peft is content if any of them matches
        if not any(name.endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise BadInput(f"--lora-targets: {start.name} has no layer {target!r}. It has: {known}")


def _check_adapter(name: str, folder: Path, base: Any) -> None:
    require_extra("llm", "peft")
    import peft

    with _loading(name):
        config = peft.PeftConfig.from_pretrained(folder)
    if not isinstance(config, peft.LoraConfig):
        raise BadInput(f"{name} holds adapters of another kind than LoRA. Merge them into their base")
    with _loading(name):
        adapted = peft.get_peft_model(base, config)
        needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        saved = peft.load_peft_weights(str(folder), device="cpu")
    misshapen = [key for key in needed.keys() & saved.keys() if needed[key].shape != saved[key].shape]
    _refuse_random(name, needed.keys() - saved.keys(), misshapen)
    if extra := saved.keys() - needed.keys():  # they would be loaded, but not saved again
        raise BadInput(f"{name} holds more than adapters: {_some(extra)}. Merge it into its base")


def _refuse_random(name: str, missing: Collection[str], misshapen: Collection[str]) -> None:
    if missing:
        raise BadInput(f"{name} lacks tensors that its model needs, which would be random: {_some(missing)}")
    if misshapen:
        raise BadInput(f"{name} has tensors of other shapes than its config gives: {_some(misshapen)}")


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more


def _is_causal(config: transformers.PreTrainedConfig) -> bool:
    # Encoders such as BERT have a causal head too, but attend both ways unless `is_decoder` is set.
    kind = type(config)
    encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder and not encoder


def _has_cache(config: transformers.PreTrainedConfig) -> bool:
    """RecurrentGemma takes one, but returns none."""
    model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    output = inspect.signature(model.forward).return_annotation
    attends = getattr(config.get_text_config(), "num_attention_heads", None)
    return bool(attends) and CausalLMOutput not in (output, *typing.get_args(output))


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]  # workers repeat its warnings
    try:
        yield
    except Exception as error:  # each file format's parser has its own
        raise BadInput(f"cannot load {name}: {summary(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
