"""Pushed LoRA adapters. A worker keeps them in memory, since vLLM loads one again after evicting it."""

from __future__ import annotations

import copy
import dataclasses
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shoal import Error

SCHEME = "shoal:"
"""An adapter's path is this and its name."""


class Adapters:
    """Takes the place of the function by which vLLM reads an adapter's folder."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load
        self._files: dict[str, dict[str, bytes]] = {}

    def replace(self, name: str, config: str, tensors: Mapping[str, Any]) -> None:
        """An adapter that vLLM refuses leaves the last one in place."""
        import safetensors.torch

        _refuse_ignored(json.loads(config))
        files = {
            "adapter_config.json": config.encode(),
            "adapter_model.safetensors": safetensors.torch.save(dict(tensors)),
        }
        self._load_files(request(name), files)
        self._files[SCHEME + name] = files

    def __call__(self, request: Any) -> Any:
        if not request.lora_path.startswith(SCHEME):
            return self._load(request)
        if request.lora_path not in self._files:
            raise Error(f"no adapter has been pushed as '{request.lora_path.removeprefix(SCHEME)}'")
        return self._load_files(request, self._files[request.lora_path])

    def _load_files(self, request: Any, files: dict[str, bytes]) -> Any:
        with tempfile.TemporaryDirectory(prefix="shoal-adapter-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            request = copy.copy(request)
            request.lora_path = folder
            return self._load(request)


def request(name: str, *, load_inplace: bool = False) -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(name, 1, SCHEME + name, load_inplace=load_inplace)


def require_enabled(worker: Any) -> None:
    if not worker.vllm_config.lora_config:
        raise Error("this engine takes no adapters. Start it with --enable-lora, or enable_lora=True.")


def _refuse_ignored(config: dict[str, Any]) -> None:
    """vLLM drops the settings that it does not know, and would then serve another model."""
    from vllm.lora.peft_helper import PEFTHelper

    known = {field.name for field in dataclasses.fields(PEFTHelper)}
    for setting in "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication":
        if config.get(setting) and setting not in known:
            raise Error(f"this release of vLLM would ignore the adapter's {setting}. Upgrade it")


def of(manager: Any) -> Adapters:
    if not isinstance(manager._load_adapter, Adapters):
        manager._load_adapter = Adapters(manager._load_adapter)
    return manager._load_adapter
