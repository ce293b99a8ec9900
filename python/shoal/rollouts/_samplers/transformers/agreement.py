"""Tries a model out, since nothing in a config says whether its samples will have the trainer's numbers."""

from typing import Any

import torch
from torch import Tensor

from shoal.rollouts._samplers.sampler import Request
from shoal.rollouts._samplers.transformers.scheduler import Engine
from shoal.rollouts._samplers.transformers.sequences import Sequence

_LEAK = 1e-4  # of the gradient; a causal model has none
# Of the logits' deviation: well above rounding.
_GAP = {torch.float32: 0.01, torch.bfloat16: 0.1, torch.float16: 0.1}
_PROMPT_TOKENS, _NEW_TOKENS = 12, 4


def disagreement(model: Any) -> str | None:
    """Why the engine's samples are not those of plain passes, if so."""
    vocabulary = len(model.get_input_embeddings().weight)
    tokens = [(vocabulary // 4 + at) % vocabulary for at in range(_PROMPT_TOKENS)]  # seldom special ones
    if _looks_ahead(model, tokens):
        return "its tokens attend to later ones"
    engine = Engine(model, stops=(), cache_bytes=0, cache_tokens=1024)
    prompts = tokens, tokens[: len(tokens) // 3]  # the second is padded
    groups = [[Sequence(Request(prompt, _NEW_TOKENS, 0, copy)) for copy in range(2)] for prompt in prompts]
    engine.submit([one for group in groups for one in group])
    try:
        while engine.busy:
            engine.step()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model's cache fails in its own way
        return f"sampling a batch with its cache fails with {error!r}"
    if any(torch.cat([_gaps(model, one) for one in group]).median() > 1 for group in groups):
        return f"in {model.dtype}, a batch with its cache has other probabilities than a plain pass"
    return None


@torch.enable_grad()
def _looks_ahead(model: Any, tokens: list[int]) -> bool:
    """By the gradient, which rounding leaves at zero."""
    embedded: list[Tensor] = []

    def watch(_: object, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        logits = _plain_logits(model, tokens)
    [gradient] = torch.autograd.grad(logits[1].max(), embedded[0])
    sizes = gradient.float().norm(dim=-1).flatten()
    return bool(sizes[2:].sum() > _LEAK * sizes.sum())


@torch.no_grad()
def _gaps(model: Any, one: Sequence) -> Tensor:
    """Between each token's two log-probabilities, as a share of what is allowed."""
    logits = _plain_logits(model, one.request.prompt + one.tokens[:-1])[-len(one.tokens) :].cpu()
    plain = logits.log_softmax(dim=1)[range(len(one.tokens)), one.tokens]
    rounding = torch.finfo(model.dtype).eps * logits.amax(dim=1).abs()
    allowed = _GAP[model.dtype] * logits.std(dim=1) + rounding
    gaps: Tensor = (plain - torch.tensor(one.log_probs)).abs() / allowed
    return gaps


def _plain_logits(model: Any, tokens: list[int]) -> Tensor:
    inputs = torch.tensor([tokens], device=model.device)
    logits: Tensor = model(input_ids=inputs, use_cache=False).logits[0].float()
    return logits
