"""The engine as a pool's member."""

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from shoal.integrations.transformers import context_limit, free_memory, limit_kernel_caches, stop_tokens
from shoal.rollouts._samplers.sampler import Request
from shoal.rollouts._samplers.stepping import SteppingSampler, Token
from shoal.rollouts._samplers.transformers.agreement import disagreement
from shoal.rollouts._samplers.transformers.scheduler import Engine
from shoal.rollouts._samplers.transformers.sequences import Sequence

_OF_A_GPU, _OF_A_HOST = 0.4, 0.2  # the cache's share of the memory that the weights leave


class TransformersSampler(SteppingSampler):
    """Samples from a causal model of transformers, with continuous batching and a prefix cache.

    Args:
        model: A folder or a name on the hub. Or a loaded model, which stays on its device.
        dtype: To load it in. By default float32 on a CPU, and the model's own on a GPU.
        device: To load it onto. By default the worker's GPU, if it has one.
        stops: The tokens that end a completion. By default the tokenizer's and the generation config's.
        cache_tokens: The most that the cache holds.
        cache_share: Or else its share of the device's memory that the weights leave.
        check: Whether to try the model out first, and refuse it if its samples differ from plain passes.
    """

    __module__ = "shoal.rollouts"

    def __init__(
        self,
        model: str | os.PathLike[str] | torch.nn.Module,
        *,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        stops: Collection[int] | None = None,
        cache_tokens: int | None = None,
        cache_share: float | None = None,
        check: bool = True,
    ) -> None:
        super().__init__()
        if cache_tokens is not None and cache_tokens < 1:
            raise ValueError(f"cache_tokens is at least 1, not {cache_tokens!r}")
        if cache_share is not None and not 0 < cache_share <= 1:
            raise ValueError(f"cache_share is above 0 and at most 1, not {cache_share!r}")
        # With a padding mask, cuDNN's attention gives wrong text on Blackwell.
        torch.backends.cuda.enable_cudnn_sdp(False)
        limit_kernel_caches()
        if not isinstance(model, torch.nn.Module):
            model = _load(model, dtype, device)
        elif dtype or device:
            raise ValueError("dtype and device are for loading. Move a loaded model yourself, with its to()")
        self._named = model.eval()  # whose parameters have a trainer's names
        self.model = cast(Any, model)
        if hasattr(self.model, "get_base_model"):  # peft's wrapper, whose adapters are inside the base
            self.model = self.model.get_base_model()
        if check and (cause := disagreement(self.model)):
            family = self.model.config.model_type
            raise ValueError(f"this {family} model cannot be sampled rightly: {cause}")

        self._vocabulary = len(self.model.get_input_embeddings().weight)
        self._limit = context_limit(self.model.config)
        self._engine = Engine(
            self.model,
            stops=_stops_of(self.model) if stops is None else stops,
            cache_bytes=_cache_bytes(self.model, cache_share),
            cache_tokens=cache_tokens,
        )
        self._open: dict[Sequence, int] = {}  # with their keys

    def weights(self) -> dict[str, Tensor]:
        """Where a push is to write: the `named_parameters()`, or if some are frozen, the others."""
        named = dict(self._named.named_parameters())
        trained = {name: weight for name, weight in named.items() if weight.requires_grad}
        return {name: weight.detach() for name, weight in (trained or named).items()}

    def pushed(self, version: int) -> None:
        """For a channel's `after`. It frees what was computed from the old weights."""
        self._weights_changed()

    def _check(self, request: Request) -> None:
        super()._check(request)
        prompt = request.prompt
        if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
            raise TypeError(f"a request's prompt is a list of token ids, not {prompt!r:.80}")
        for token in min(prompt), max(prompt):
            if not 0 <= token < self._vocabulary:
                raise ValueError(
                    f"a prompt has the token {token}, but the model has {self._vocabulary:,} tokens. "
                    "Use the model's own tokenizer"
                )
        if self._limit and len(prompt) + request.max_tokens > self._limit[0]:
            most, why = self._limit
            raise ValueError(
                f"a prompt of {len(prompt):,} tokens with up to {request.max_tokens:,} more is longer than "
                f"the {most:,} that the model {why}. Give the Policy max_context={most}"
            )

    def _add(self, requests: dict[int, Request], cohort: str | None) -> None:
        added = {Sequence(request, cohort): key for key, request in requests.items()}
        self._open |= added
        self._engine.submit(list(added))

    def _abort(self, keys: list[int]) -> None:
        gone = set(keys)
        self._engine.abort({one for one, key in self._open.items() if key in gone})
        self._open = {one: key for one, key in self._open.items() if key not in gone}

    def _step(self) -> Iterator[Token]:
        with self._on_its_device():
            stepped = self._engine.step()
        for one in stepped:
            key = self._open.pop(one) if self._engine.has_ended(one) else self._open[one]
            yield Token(key, one.tokens[-1], one.log_probs[-1], one.tokens[-1] in self._engine.stops)

    def _weights_changed(self) -> None:
        self._engine.weights_changed()

    def _reset(self) -> None:
        self._open.clear()
        self._engine.clear()

    def _rest(self) -> None:
        self._engine.clear()
        torch.cuda.empty_cache()

    def _on_its_device(self) -> contextlib.AbstractContextManager[object]:
        """Each thread has a current GPU of its own."""
        device = self.model.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _load(
    name: str | os.PathLike[str], dtype: str | torch.dtype | None, device: str | torch.device | None
) -> torch.nn.Module:
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=dtype or ("float32" if device.type == "cpu" else "auto"),
        trust_remote_code=False,
        use_kernels=False,
    )
    return model.to(device)  # type: ignore[no-any-return]


def _stops_of(model: Any) -> list[int]:
    if model.name_or_path:
        return stop_tokens(model.name_or_path)
    raise ValueError("this model has no files that name its stop tokens. Give them as stops=[...]")


def _cache_bytes(model: Any, share: float | None) -> int:
    """Free memory only halves it, so that its small changes leave a resumed run the same batches."""
    if model.device.type == "cuda":
        total, usual = torch.cuda.get_device_properties(model.device).total_memory, _OF_A_GPU
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        usual = _OF_A_HOST / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    size = int((share or usual) * max(0, total - sum(weight.nbytes for weight in model.parameters())))
    free = free_memory(model.device)
    while size > free // 2:
        size //= 2
    return size
