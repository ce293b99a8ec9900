"""Copies of the linear layers' weights in oneDNN's layout, into which it otherwise packs at every call."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

_USUAL_ROWS = 32  # a hint; any number works


class PrepackedWeights:
    """Does nothing but on x86 CPUs. The parameters stay as they are, for pushes to write into."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [one for one in model.modules() if type(one) is nn.Linear and _can_pack(one.weight)]
        self._has_trained = any(weight.requires_grad for weight in model.parameters())
        self._forwards: dict[nn.Linear, Callable[[Tensor], Tensor]] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Other passes are left alone, so that their rounding does not depend on what was packed before."""
        try:
            for layer in self._layers:
                if layer not in self._forwards:
                    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
                    self._forwards[layer] = functools.partial(_linear, packed, layer.bias)
                vars(layer)["forward"] = self._forwards[layer]
            yield
        finally:
            for layer in self._layers:
                vars(layer).pop("forward", None)

    def forget_trained(self) -> None:
        """A base under adapters is not pushed. A model that is frozen whole may be."""
        for layer in self._layers:
            if layer.weight.requires_grad or not self._has_trained:
                self._forwards.pop(layer, None)


def _linear(packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
    return outputs


def _can_pack(weight: Tensor) -> bool:
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (on_x86 and torch.backends.mkldnn.is_available()):  # type: ignore[no-untyped-call]
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
