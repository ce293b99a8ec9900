"""The sampler mesh's actor, and its implementation on transformers."""

import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from shoal.recipes import BadInput
from shoal.recipes.grpo._model.memory import room
from shoal.recipes.grpo._model.policy import STEPS_LEARNT, Policy, inference_dtype
from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rollouts import Rollouts
from shoal.recipes.grpo._sampling.engine import Engine, Request, disagreement
from shoal.recipes.grpo._training.packed_attention import FAMILIES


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
        family = self.policy.model.config.model_type
        if family not in FAMILIES and (cause := disagreement(self.policy.model)):
            raise BadInput(f"{start.name} is a {family} model that cannot be sampled rightly: {cause}")
        self._engine = Engine(
            self.policy.model,
            stops=self.stops,
            temperature=options.temperature,
            top_p=options.top_p,
            cache_bytes=_cache_bytes(self.policy, options),
            cache_tokens=options.sampler_tokens,
        )

    def parameters(self) -> dict[str, Tensor]:
        return self.policy.weights()

    def pushed(self, version: int) -> None:
        self._engine.weights_changed()

    def complete(self, prompts: list[list[int]], seeds: list[int] | None, into: Completions) -> None:
        _, copies, limit = into.tokens.shape
        try:
            groups = [
                self._engine.submit(Request(prompt, copies, limit, seeds[row] if seeds else None))
                for row, prompt in enumerate(prompts)
            ]
            while self._engine.busy:
                self._engine.step()
        finally:
            # The trainers may need the memory. A GPU of its own keeps its cache, and so its graphs.
            if self._engine.busy or self.options.colocate or self.options.device == "cpu":
                self._engine.clear()
        for row, group in enumerate(groups):
            for copy, made in enumerate(group):
                into.lengths[row, copy] = length = len(made.tokens)
                into.tokens[row, copy, :length] = torch.tensor(made.tokens)
                into.log_probs[row, copy, :length] = torch.tensor(made.log_probs)


def _cache_bytes(policy: Policy, options: Options) -> int:
    """Free memory only halves it, so that its small changes leave a resumed run the same batches."""
    if options.device == "cuda":
        total = torch.cuda.get_device_properties(policy.device).total_memory
        share = 0.2 if options.colocate else 0.4
    else:
        total, share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0.2 / options.samplers
    size = int(share * max(0, total - sum(weight.nbytes for weight in policy.model.parameters())))
    free = room(policy.device)
    while size > free:
        size //= 2
    return size
