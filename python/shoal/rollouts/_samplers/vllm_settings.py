"""A request in vLLM's terms, for an engine in this process and for a server."""

from collections.abc import Collection
from typing import Any

from shoal.rollouts._samplers.sampler import Request

_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this, and then gives another distribution's log-probs


def fitted(request: Request, context: int) -> Request:
    """Cut to the engine's `max_model_len`."""
    if len(request.prompt) >= context:
        raise ValueError(
            f"a prompt of {len(request.prompt):,} tokens leaves no room in vLLM's max_model_len of "
            f"{context:,}. Give the policy that as its max_context"
        )
    return request._replace(max_tokens=min(request.max_tokens, context - len(request.prompt)))


def sampling_settings(request: Request, stops: Collection[int]) -> dict[str, Any]:
    """For `SamplingParams`."""
    if request.seed is not None and request.temperature < _LOWEST_TEMPERATURE:
        raise ValueError(f"vLLM's lowest temperature is {_LOWEST_TEMPERATURE}, not {request.temperature}")
    return {
        "max_tokens": request.max_tokens,
        "temperature": 0.0 if request.seed is None else request.temperature,
        "top_p": request.top_p,
        # Not their sum, as for vLLM's own copies: groups with the seeds 0, 1, 2 would share most samples.
        "seed": None if request.seed is None else hash((request.seed, request.copy)) % 2**63,
        "stop_token_ids": sorted(stops),
        "logprobs": 0,  # the sampled token's alone
        "detokenize": False,
        # A model's generation config may set these, and a trainer does not apply them.
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    }
