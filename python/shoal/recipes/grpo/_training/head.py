"""Runs a model up to its head, and leaves the logits to `logits.py`."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shoal.recipes.grpo._training.logits import Distribution, chunked_log_probs

_TINY, _HUGE = 2.0**-20, 2.0**40
_RAMP = 50.0  # beyond any real logit


class TokenScores(nn.Module):
    """A module, so that under FSDP the head's weights are whole while it runs, and in its backward pass."""

    def __init__(self, model: Any, temperature: float, top_p: float) -> None:
        super().__init__()
        self.model = model
        self._temperature, self._top_p = temperature, top_p
        self._is_linear = _is_linear(model.get_output_embeddings())
        self._after_head: Distribution | None = None

    def forward(self, inputs: dict[str, Any], places: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the `tokens` that follow `places` in the flat input, and the entropy."""
        hidden = self._head_inputs(inputs) if self._is_linear else None
        if hidden is None or self._after_head is None:  # only the model knows how to make its logits
            self._is_linear = False
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, -2).index_select(0, places)
            return chunked_log_probs(logits, None, None, tokens, self._tempered(Distribution()))
        hidden = hidden.flatten(0, -2).index_select(0, places)
        linear = _as_linear(self.model.get_output_embeddings(), hidden)
        return chunked_log_probs(*linear, tokens, self._tempered(self._after_head))

    def _tempered(self, plain: Distribution) -> Distribution:
        cap = plain.cap and plain.cap / self._temperature
        return replace(plain, scale=plain.scale / self._temperature, cap=cap, top_p=self._top_p)

    def _head_inputs(self, inputs: dict[str, Any]) -> Tensor | None:
        """The head gets no rows. The first time it yields known values, to show what is done to them."""
        head, seen, probes = self.model.get_output_embeddings(), [], []

        def before(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][..., :0, :].detach()

        def after(_: nn.Module, __: object, outputs: Tensor) -> Tensor:
            probes.append(torch.linspace(-_RAMP, _RAMP, outputs.shape[-1], device=outputs.device))
            probes[0][0], probes[0][1] = _TINY, _HUGE
            return probes[0].clone()[None, None]

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(head.register_forward_pre_hook(before))
            if self._after_head is None:
                hooks.enter_context(head.register_forward_hook(after))
            logits = self.model(**inputs, use_cache=False).logits
        if probes:
            self._after_head = _fitted(probes[0], logits.detach().flatten().float())
        return seen[0] if seen else None


def _fitted(outputs: Tensor, logits: Tensor) -> Distribution | None:
    """The scale and the cap that make these logits from these outputs, if any do."""
    scale, highest = float(logits[0]) / _TINY, float(logits[1])
    fit = Distribution(scale, highest if highest < scale * _HUGE / 2 else None)
    fits = logits.shape == outputs.shape and torch.allclose(fit.logits(outputs), logits, 1e-4, 1e-5)
    return fit if fits else None


def _is_linear(head: Any) -> bool:
    if hasattr(head, "lora_A"):
        return _is_linear(head.base_layer) and not head.lora_variant and not any(head.lora_bias.values())
    return type(head) is nn.Linear


def _as_linear(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The inputs, weight and bias of one product. LoRA adds features: merged, it would round away."""
    weight = head.weight
    hidden = hidden.to(weight.dtype)
    for name, down in getattr(head, "lora_A", {}).items():
        features = down(hidden.to(down.weight.dtype)) * head.scaling[name]
        hidden = torch.cat([hidden, features.to(hidden.dtype)], dim=1)
        weight = torch.cat([weight, head.lora_B[name].weight.to(weight.dtype)], dim=1)
    return hidden, weight, head.bias
