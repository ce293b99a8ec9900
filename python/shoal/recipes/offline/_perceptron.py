"""Linear layers with ReLU between them, where nearly all of an update's time goes.

Torch multiplies matrices with MKL, which uses AVX-512 on Intel's CPUs alone. oneDNN, which torch also ships,
uses it on AMD's too, and is twice as fast there.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_USE_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_LEAST_PRODUCTS = 2**21  # in a layer. With fewer, calling oneDNN costs more than it saves.


class Perceptron(nn.Sequential):
    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        layers: list[nn.Module] = []
        for sizes in itertools.pairwise([inputs, *hidden, outputs]):
            linear = nn.Linear(*sizes)
            nn.init.orthogonal_(linear.weight, math.sqrt(2))
            nn.init.zeros_(linear.bias)
            layers += [linear, nn.ReLU()]
        super().__init__(*layers[:-1])  # saved policies name their weights by these positions

    def forward(self, rows: Tensor) -> Tensor:
        *hidden, last = ((layer.weight, layer.bias) for layer in self if isinstance(layer, nn.Linear))
        for weight, bias in hidden:
            if _USE_ONEDNN and rows.is_cpu and len(rows) * weight.numel() >= _LEAST_PRODUCTS:
                rows = _OneDnnLayer.apply(rows, weight, bias)  # type: ignore[no-untyped-call]
            else:
                rows = nn.functional.linear(rows, weight, bias).relu_()
        return nn.functional.linear(rows, *last)


class _OneDnnLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        outputs = _linear(rows, weight, bias, "relu")
        context.save_for_backward(rows, weight, outputs)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        rows, weight, outputs = context.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradients[0], outputs, 0)
        of_rows = _linear(gradient, weight.T) if context.needs_input_grad[0] else None
        return of_rows, _linear(gradient.T, rows.T), gradient.sum(0)


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, activation, [], "")
    return outputs
