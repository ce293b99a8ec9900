"""What trainers and the reference share: the log-probabilities of a batch's tokens, a pass at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shoal.recipes.grpo._model import memory
from shoal.recipes.grpo._model.policy import Policy, inference_dtype
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training.batch import Batch, Tail
from shoal.recipes.grpo._training.head import TokenScores
from shoal.recipes.grpo._training.micro_batches import (
    Group,
    MicroBatch,
    micro_batches,
    packed_inputs,
    padded_inputs,
)
from shoal.recipes.grpo._training.packed_attention import use_packed_attention
from shoal.recipes.grpo._training.parallel import Replicated, Sharded

_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 32_768}  # larger passes are no faster
_PROMPTS_IN_A_PASS = 4  # at least this many times the longest, or splitting groups would waste much
_KEYS_TO_A_TOKEN = 8  # a copy of a prompt's key and value takes at most this part of a token's memory


class Scorer(Policy):
    def __init__(self, start: Pretrained, options: Options, *, learns: bool) -> None:
        dtype = inference_dtype(options)
        self.parallel = (Sharded if options.fsdp else Replicated)(torch.device(options.device), learns=learns)
        super().__init__(start, options, dtype)
        if not learns:
            self.model.requires_grad_(False)
        self.packs = use_packed_attention(self.model, self.device, dtype)
        blocks = memory.blocks_of(self.model)
        self._token_bytes = memory.bytes_per_token(self.model, dtype, packed=self.packs)
        if not learns:  # a layer's activations are gone by the next
            self._token_bytes = 2 * self._token_bytes // max(2, len(blocks))
        self._tokens_that_fit, self._recomputes = 0, False
        for block in blocks:  # inside FSDP's hooks, so that a rank may recompute when the others do not
            block.forward = functools.partial(self._run_block, block.forward)
        self._scores = TokenScores(self.model, options.temperature, options.top_p)
        self.parallel.place(self._scores, blocks)

    def _load(self, start: Pretrained, dtype: torch.dtype) -> Any:
        return self.parallel.load(start, dtype, has_adapters=bool(self.options.lora))

    def plan(self, batch: Batch, *, whole_episodes: bool = False) -> tuple[list[MicroBatch], int]:
        """This rank's passes, and how many times it must then call `idle_pass`."""
        fit = max(1, memory.room(self.device) // self._token_bytes)
        self._tokens_that_fit = 1 << (fit.bit_length() - 1)  # so that the plan, and its rounding, seldom vary
        longest = max(map(len, batch.prefixes), default=0)
        enough = max(_ENOUGH_TOKENS[self.device.type], _PROMPTS_IN_A_PASS * longest)
        # Where groups would be cut to bits, it is cheaper to recompute activations than prompts.
        budget = self.options.micro_batch_tokens or min(enough, max(self._tokens_that_fit, 2 * longest))
        parts = list(micro_batches(batch, budget, packed=self.packs, whole_episodes=whole_episodes))
        return parts, self.parallel.passes(len(parts)) - len(parts)

    def scores(self, batch: Batch, part: MicroBatch) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropy. Each is [sequence, position], and 0 past a sequence's length."""
        real = part.real
        places = torch.from_numpy(np.flatnonzero(real)).to(self.device)
        log_probs, entropy = (
            flat.new_zeros(real.size).index_copy(0, places, flat).view(real.shape)
            for flat in self._pass(part.groups(batch))
        )
        return log_probs, entropy

    def idle_pass(self) -> Tensor:
        """A zero that took the same collectives as a real pass, and whose backward pass does too."""
        tail = Tail(0, np.zeros(2, np.int64), np.ones(2, np.bool_), {})
        return 0 * self._pass([(tail.tokens[:1], [tail])])[0].sum()

    def _pass(self, groups: list[Group]) -> tuple[Tensor, Tensor]:
        inputs, places = (packed_inputs if self.packs else padded_inputs)(groups, self.device)
        size = inputs["input_ids"].numel()
        if self.packs:
            size += (len(inputs["packing"].seen) - size) // _KEYS_TO_A_TOKEN
        self._recomputes = torch.is_grad_enabled() and size > self._tokens_that_fit
        tokens = np.concatenate([tail.tokens[tail.mask] for _, tails in groups for tail in tails])
        return self._scores(inputs, *(torch.from_numpy(one).to(self.device) for one in (places, tokens)))  # type: ignore[no-any-return]

    def _run_block(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._recomputes:
            return checkpoint(functools.partial(forward, **keywords), *arguments, use_reentrant=False)
        return forward(*arguments, **keywords)
