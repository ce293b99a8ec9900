"""What Shoal knows of vLLM's layers, and of the reload that repeats what follows their first load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._interface import require

_RELOAD = "vllm.model_executor.model_loader.reload"
# By name, since a subclass may repack.
_LINEAR, _EMBEDDING = "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"


def require_reload() -> None:
    interface = {
        f"{_RELOAD}.layerwise:get_layerwise_info": ["layer"],
        f"{_RELOAD}.layerwise:initialize_layerwise_reload": ["model"],
        f"{_RELOAD}.layerwise:finalize_layerwise_reload": [],
        f"{_RELOAD}.meta:to_meta_tensor": [],
        f"{_RELOAD}.sanitize:restore_layer_refs": [],
    }
    require("vLLM", interface)


def as_loaded(layer: Any) -> Iterator[tuple[dict[str, Any], str, Tensor, bool]]:
    """Each loadable tensor: its dict and name, a meta copy as its loader sees it, and whether it stays so."""
    from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize

    parameters, buffers = layerwise.get_layerwise_info(layer).restore_metadata
    parameters = {
        name: one for name, one in layer._parameters.items() if name in meta.SKIP_TENSORS
    } | parameters
    buffers = {name: one for name, one in buffers.items() if name not in layer._non_persistent_buffers_set}
    method = _method_of(layer)
    for members, recorded in (layer._parameters, parameters), (layer._buffers, buffers):
        for name, tensor in recorded.items():
            if tensor is None:
                continue
            copy = sanitize.restore_layer_refs(meta.to_meta_tensor(tensor), layer)
            if hasattr(copy, "weight_loader"):  # a reload leaves its own in that place
                copy.weight_loader = layerwise._get_original_loader(copy)
            live = members.get(name)
            is_plain = method is None or (method in (_LINEAR, _EMBEDDING) and copy.ndim <= 2)
            yield members, name, copy, is_plain and live is not None and _layout(live) == _layout(copy)


def needing_weights(model: Any) -> set[torch.nn.Module]:
    """A trainer need not have a vision tower, nor attention's scales."""
    language = model.get_language_model() if hasattr(model, "get_language_model") else model
    return {layer for layer in language.modules() if not _is_attention(layer)}


@torch.no_grad()
def reload(
    model: Any,
    model_config: Any,
    layers: list[torch.nn.Module],
    tensors: Iterable[tuple[str, Tensor]] | None,
) -> None:
    """Loads `layers`, and then makes again all that vLLM derives from any layer's weights."""
    from vllm.model_executor.model_loader.reload import layerwise

    for layer in layers:
        _forget_cpu_kernel(layer)
    for layer in *layers, *filter(_is_attention, model.modules()):
        layerwise.initialize_layerwise_reload(layer)
    try:
        if tensors is not None:
            model.load_weights(tensors)
    except BaseException:
        for layer in model.modules():  # or the next reload would count what this one has buffered
            info = layerwise.get_layerwise_info(layer)
            info.loaded_weights.clear()
            info.load_numel = 0
        raise
    finally:
        layerwise.finalize_layerwise_reload(model, model_config)
    for layer in model.modules():
        if _method_of(layer) == _EMBEDDING:  # the CPU's kernels keep a packed copy of the head
            layer.quant_method.process_weights_after_loading(layer)


def _is_attention(layer: Any) -> bool:
    """Of the kind that derives tensors from other layers' weights, once those are loaded."""
    from vllm.model_executor.layers import attention

    if hasattr(attention, "is_deferred_attention_layer"):
        return bool(attention.is_deferred_attention_layer(layer))
    return isinstance(layer, attention.Attention | attention.MLAAttention)  # in what frameworks pin


def _forget_cpu_kernel(layer: Any) -> None:
    """The CPU's expert kernel packs the weights as it is made, and vLLM's reload would keep the old one."""
    for method in (getattr(part, "quant_method", None) for part in layer.modules()):
        if getattr(getattr(method, "unquantized_backend", None), "name", None) == "CPU":
            method.moe_kernel = None  # type: ignore[union-attr]


def _method_of(layer: Any) -> str | None:
    method = vars(layer).get("quant_method") or layer._modules.get("quant_method")  # not a wrapped layer's
    return None if method is None else type(method).__name__


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
