"""The sampler mesh's actor, and its implementation on transformers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._policy import STEPS_LEARNT, Continuation, Policy, inference_dtype, token_log_probs
from shoal.recipes.grpo._pretrained import Pretrained
from shoal.recipes.grpo._rollouts import Rollouts


@dataclass(frozen=True)
class Completions:
    """To be filled in. As in `Rollouts`, on the CPU."""

    tokens: Tensor
    log_probs: Tensor
    lengths: Tensor


class Sampler(ABC):
    def __init__(self, start: Pretrained, options: Options) -> None:
        self.options = options
        self._tokenizer = start.tokenizer()
        has_own = (start.folder / "generation_config.json").is_file()
        name = "generation_config.json" if has_own else "config.json"
        configured = transformers.GenerationConfig.from_pretrained(start.folder, name).eos_token_id
        stops = [
            self._tokenizer.eos_token_id,
            *(configured if isinstance(configured, list) else [configured]),
        ]
        self.stops = [token for token in stops if token is not None]
        self._unshown = {*self.stops, self._tokenizer.pad_token_id}
        self._steps_learnt = torch.zeros(1, dtype=torch.int64)

    def sample(self, requests: list[tuple[list[int], int]]) -> Rollouts:
        """A group of completions for each prompt, from its seed."""
        prompts, seeds = [prompt for prompt, _ in requests], [seed for _, seed in requests]
        return self._rollouts(prompts, self.options.group, seeds)

    def answer(self, prompts: list[list[int]]) -> Rollouts:
        """One greedy completion for each prompt."""
        return self._rollouts(prompts, 1, None)

    def weights(self) -> dict[str, Tensor]:
        return self.parameters() | {STEPS_LEARNT: self._steps_learnt}

    def pushed(self, version: int) -> None:  # noqa: B027  (most have nothing to do)
        """Runs after each push."""

    @abstractmethod
    def parameters(self) -> dict[str, Tensor]:
        """Where a push is to write, under the trainer's names."""

    @abstractmethod
    def complete(self, prompts: list[list[int]], seeds: list[int] | None, into: Completions) -> None:
        """Greedily if there are no seeds."""

    def _rollouts(self, prompts: list[list[int]], copies: int, seeds: list[int] | None) -> Rollouts:
        started = time.perf_counter()
        tokens = torch.zeros(len(prompts), copies, self.options.max_new_tokens, dtype=torch.int64)
        made = Completions(tokens, torch.zeros(tokens.shape), torch.zeros_like(tokens[..., 0]))
        if prompts:
            self.complete(prompts, seeds, made)
        if self.options.colocate:
            torch.cuda.empty_cache()  # for the trainer that shares this GPU
        ends_in_stop = np.isin(tokens[..., -1].numpy(), self.stops)
        return Rollouts(
            prompts=prompts,
            texts=[list(map(self._decode, *group)) for group in zip(tokens, made.lengths, strict=True)],
            tokens=tokens.numpy(),
            log_probs=made.log_probs.numpy(),
            lengths=made.lengths.numpy(),
            truncated=(made.lengths.numpy() == self.options.max_new_tokens) & ~ends_in_stop,
            steps_learnt=np.full(len(prompts), int(self._steps_learnt)),
            seconds=np.full(len(prompts), time.perf_counter() - started),
        )

    def _decode(self, tokens: Tensor, length: Tensor) -> str:
        """Other special tokens stay, as a reward may look for them."""
        shown = [token for token in tokens[:length].tolist() if token not in self._unshown]
        return str(self._tokenizer.decode(shown, skip_special_tokens=False))


class TransformersSampler(Sampler):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, options)
        self.policy = Policy(start, options, inference_dtype(options))
        self.policy.model.to(self.policy.device)

    def parameters(self) -> dict[str, Tensor]:
        return self.policy.weights()

    @torch.no_grad()
    def complete(self, prompts: list[list[int]], seeds: list[int] | None, into: Completions) -> None:
        _, copies, longest = into.tokens.shape
        device, temperature = self.policy.device, self.options.temperature
        stops = torch.tensor(self.stops, dtype=torch.int64)
        draws = torch.empty(into.tokens.shape)
        for draw, seed in zip(draws, seeds or (), strict=False):
            draw.uniform_(generator=torch.Generator().manual_seed(seed))

        costs = [copies * (len(prompt) + longest) for prompt in prompts]
        for rows in _runs(costs, self.options.sampler_tokens):
            # The prompt and completion index of each sequence that has not stopped.
            row, copy = torch.cartesian_prod(torch.tensor(rows), torch.arange(copies)).unbind(dim=1)
            sequences = Continuation(
                self.policy.model, prompts[rows.start : rows.stop], row - rows.start, device
            )
            for position in range(longest):
                logits = sequences.logits[:, -1].float()
                if seeds is None:
                    chosen = logits.argmax(dim=1)
                else:
                    chosen = _draw(logits / temperature, draws[row, copy, position].to(device))
                into.tokens[row, copy, position] = chosen.cpu()
                into.log_probs[row, copy, position] = token_log_probs(logits, chosen, temperature).cpu()
                into.lengths[row, copy] += 1
                going = torch.isin(chosen.cpu(), stops, invert=True)
                if position + 1 == longest or not going.any():
                    break
                if not going.all():
                    sequences.select(going.nonzero().squeeze(1).to(device))
                    row, copy = row[going], copy[going]
                sequences.extend(chosen[going.to(device), None])


def _draw(logits: Tensor, draws: Tensor) -> Tensor:
    """The token of each sequence, from a number in [0, 1) for each."""
    cumulative = logits.softmax(dim=1).cumsum(dim=1)
    chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True).squeeze(1)
    return chosen.clamp(max=logits.shape[1] - 1)  # the product can round up to the total


def _runs(costs: list[int], budget: int) -> Iterator[range]:
    """Runs of rows that cost at most `budget` once padded to their dearest. A dearer row goes alone."""
    start = 0
    for end in range(1, len(costs) + 1):
        if end == len(costs) or (end + 1 - start) * max(costs[start : end + 1]) > budget:
            yield range(start, end)
            start = end
