"""Copies of the linear layers' weights in oneDNN's layout, into which it otherwise packs at every call."""

import functools

import torch
from torch import Tensor, nn

_USUAL_ROWS = 32  # a hint; any number works


class PrepackedWeights:
    """Does nothing but on x86 CPUs. The parameters stay as they are, for pushes to write into."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [one for one in model.modules() if type(one) is nn.Linear and _can_pack(one.weight)]
        self._unpacked = list(self._layers)

    def pack(self) -> None:
        while self._unpacked:
            layer = self._unpacked.pop()
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
            vars(layer)["forward"] = functools.partial(_linear, layer.weight, packed, layer.bias)

    def forget_trained(self) -> None:
        for layer in self._layers:
            if layer.weight.requires_grad and vars(layer).pop("forward", None):
                self._unpacked.append(layer)


def _linear(weight: Tensor, packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # the packed product has no gradient
        return nn.functional.linear(inputs, weight, bias)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
    return outputs


def _can_pack(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and torch.backends.mkldnn.is_available()):  # type: ignore[no-untyped-call]
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
