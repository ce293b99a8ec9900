"""The sampler mesh's actor."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from shoal.recipes.grpo.options import Options
from shoal.recipes.grpo.policy import Continuation, Policy, encode, micro_batches, token_log_probs
from shoal.recipes.grpo.prompt_file import Problem
from shoal.recipes.grpo.rollouts import Rollouts

_TOKENS_AT_ONCE = 16_384  # bounds the attention cache

_Choose = Callable[[Tensor, Tensor], Tensor]  # logits and a number in [0, 1) for each sequence, to its token


class Sampler(Policy):
    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder, options)
        configured = self.model.generation_config.eos_token_id
        stops = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        self._stops = torch.tensor([token for token in stops if token is not None], dtype=torch.int64)

    def sample(self, problems: list[Problem], step: int) -> Rollouts:
        """A group of completions for each problem."""
        # A prompt's random numbers don't depend on its rank, so neither does the run on the mesh's size.
        draws = torch.empty(len(problems), self.options.group, self.options.max_new_tokens)
        for row, problem in enumerate(problems):
            seed = random.Random(f"{self.options.seed} {step} {problem.prompt}").getrandbits(63)
            draws[row].uniform_(generator=torch.Generator().manual_seed(seed))
        return self._complete(problems, draws, self._draw)

    def answer(self, problems: list[Problem]) -> Rollouts:
        """One greedy completion for each problem."""
        unused = torch.zeros(len(problems), 1, self.options.max_new_tokens)
        return self._complete(problems, unused, lambda logits, _: logits.argmax(dim=1))

    def _draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        cumulative = (logits / self.options.temperature).softmax(dim=1).cumsum(dim=1)
        return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True).squeeze(1)

    @torch.no_grad()
    def _complete(self, problems: list[Problem], draws: Tensor, choose: _Choose) -> Rollouts:
        _, copies, longest = draws.shape
        prompts = [encode(self.tokenizer, problem.prompt, chat=self.options.chat) for problem in problems]
        tokens = torch.zeros(draws.shape, dtype=torch.int64)
        log_probs = torch.zeros(draws.shape)
        lengths = torch.zeros(draws.shape[:2], dtype=torch.int64)

        costs = [copies * (len(prompt) + longest) for prompt in prompts]
        for rows in micro_batches(range(len(prompts)), costs, _TOKENS_AT_ONCE):
            sequences = Continuation(self.model, [prompts[row] for row in rows], copies)
            # The prompt and completion index of each sequence that has not stopped.
            row, copy = torch.cartesian_prod(torch.tensor(rows), torch.arange(copies)).unbind(dim=1)
            for position in range(longest):
                logits = sequences.logits[:, -1]
                chosen = choose(logits, draws[row, copy, position])
                tokens[row, copy, position] = chosen
                log_probs[row, copy, position] = token_log_probs(logits, chosen, self.options.temperature)
                lengths[row, copy] += 1
                going = torch.isin(chosen, self._stops, invert=True)
                if position + 1 == longest or not going.any():
                    break
                if not going.all():
                    sequences.select(going.nonzero().squeeze(1))
                    row, copy = row[going], copy[going]
                sequences.extend(chosen[going, None])

        return Rollouts(
            prompts=prompts,
            answers=[problem.answer for problem in problems],
            texts=[list(map(self._decode, *group)) for group in zip(tokens, lengths, strict=True)],
            tokens=tokens.numpy(),
            log_probs=log_probs.numpy(),
            lengths=lengths.numpy(),
            rewards=torch.zeros(lengths.shape).numpy(),
        )

    def _decode(self, tokens: Tensor, length: Tensor) -> str:
        return str(self.tokenizer.decode(tokens[:length].tolist(), skip_special_tokens=True))
