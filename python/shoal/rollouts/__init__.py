"""Episodes with a language model, recorded token for token, for any trainer.

An episode is an async function that talks to the policy through a `Chat`, and returns a reward.
"""

from typing import TYPE_CHECKING

from ._chat import Chat, OutOfTokens
from ._cohort import Cohort
from ._episode import Episode, Trace
from ._messages.prompts import render
from ._policy import Policy
from ._samplers.sampler import Completion, Request, Sampler
from ._schedule import Schedule

__all__ = [
    "Chat",
    "Cohort",
    "Completion",
    "Endpoint",
    "Episode",
    "OutOfTokens",
    "Policy",
    "Request",
    "Sampler",
    "Schedule",
    "ServerSampler",
    "Trace",
    "TransformersSampler",
    "VllmSampler",
    "render",
]

if TYPE_CHECKING:
    from ._endpoint import Endpoint
    from ._samplers.server import ServerSampler
    from ._samplers.transformers import TransformersSampler
    from ._samplers.vllm import VllmSampler
else:
    # These import torch or an HTTP library, which most workers need not wait for.
    _HOMES = {
        "Endpoint": "._endpoint",
        "ServerSampler": "._samplers.server",
        "TransformersSampler": "._samplers.transformers",
        "VllmSampler": "._samplers.vllm",
    }

    def __getattr__(name):
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'shoal.rollouts' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__():
        return __all__
