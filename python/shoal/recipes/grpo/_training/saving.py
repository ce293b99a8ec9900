"""Writes the trained model for `from_pretrained`."""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from shoal.recipes.grpo._model.policy import Policy
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._training.parallel import whole

_GENERATION_CONFIG = "generation_config.json"


def save_model(policy: Policy, start: Pretrained, folder: Path) -> None:
    """Every rank must call it."""
    dtype, merges = getattr(torch, policy.options.save_dtype), policy.adapted and policy.options.merge
    is_first, trained = dist.get_rank() == 0, policy.trained()
    tensors = trained if policy.adapted else policy.model.state_dict(keep_vars=True)
    exact = {id(weight): trained.get(name, weight) for name, weight in policy.model.named_parameters()}
    state: dict[str, Tensor] = {}
    copies: dict[int, Tensor] = {}  # tied weights share one, so that it is written once
    for name, tensor in tensors.items():
        gathered = whole(exact.get(id(tensor), tensor).detach())
        if is_first:
            rounds = id(tensor) in exact and not merges
            state[name] = copies.setdefault(id(tensor), gathered.to("cpu", dtype if rounds else None))
    if not is_first:
        return
    if merges:
        merged = _merged(policy.adapted, state, start).to(dtype)
        _save_whole(merged, merged.state_dict(), dtype, start, folder)
    elif policy.adapted:
        _save_adapters(policy.adapted, state, folder)
    else:
        _save_whole(policy.model, state, dtype, start, folder)
    start.tokenizer().save_pretrained(folder)


def _save_adapters(adapted: Any, state: dict[str, Tensor], folder: Path | str) -> None:
    state = {f"base_model.model.{name}": tensor for name, tensor in state.items()}
    # Left to decide that, peft would ask the hub for the base model's vocabulary.
    adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)


def _merged(adapted: Any, state: dict[str, Tensor], start: Pretrained) -> Any:
    """Into the base as it is on disk, since the trainers' own may be rounded or sharded."""
    import peft

    base = start.model(dtype=torch.float32)
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if any(hasattr(end, "base_layer") for end in ends):  # if they were tied, they now differ
        head = base.get_output_embeddings()
        head.weight = copy.deepcopy(head.weight)
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    with tempfile.TemporaryDirectory() as folder:
        _save_adapters(adapted, state, folder)
        return peft.PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()


def _save_whole(
    model: Any, state: dict[str, Tensor], dtype: torch.dtype, start: Pretrained, folder: Path
) -> None:
    # transformers loads generation settings that it refuses to save, so their file is copied as it is.
    model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
    model.save_pretrained(folder, state_dict=state)
    (folder / _GENERATION_CONFIG).unlink(missing_ok=True)
    if (original := start.folder / _GENERATION_CONFIG).is_file():
        shutil.copyfile(original, folder / _GENERATION_CONFIG)
    config = copy.deepcopy(model.config)  # which names the type that the model computed in
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(folder)
