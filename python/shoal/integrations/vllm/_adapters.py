"""Pushed LoRA adapters. A worker keeps them in memory, since vLLM loads one again after evicting it."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from shoal import Error

SCHEME = "shoal:"
"""An adapter's path is this and its name."""


class Adapters:
    """Takes the place of the function by which vLLM reads an adapter's folder."""

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load
        self._files: dict[str, dict[str, bytes]] = {}

    def replace(self, name: str, config: str, tensors: dict[str, Tensor]) -> None:
        """An adapter that vLLM refuses leaves the last one in place."""
        import safetensors.torch
        from vllm.lora.request import LoRARequest

        files = {
            "adapter_config.json": config.encode(),
            "adapter_model.safetensors": safetensors.torch.save(tensors),
        }
        self._load_files(LoRARequest(name, 1, SCHEME + name), files)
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


def of(manager: Any) -> Adapters:
    if not isinstance(manager._load_adapter, Adapters):
        manager._load_adapter = Adapters(manager._load_adapter)
    return manager._load_adapter
