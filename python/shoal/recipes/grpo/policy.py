"""The language model, as samplers and trainers both hold it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from shoal.recipes.grpo.options import Options


class Policy:
    def __init__(self, folder: Path, options: Options) -> None:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.options = options
        self.tokenizer = load_tokenizer(folder)
        # float32, since small updates round to nothing in 16 bits. No dropout, so both roles agree.
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False
        )
        self.model.train(False)

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}


class Continuation:
    """Prompts that the model has read once each, then forked into `copies` sequences that go on separately.

    A group shares its prompt, so this saves most of the work of short completions, backward pass included.
    """

    def __init__(self, model: Any, prompts: Sequence[list[int]], copies: int) -> None:
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        self._model = model
        self._mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self._cache: Any = None
        # transformers renamed it, and a model ignores keywords that it doesn't know.
        self._cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self.logits = self._forward(tokens, keep=1)  # [sequence, position, token], for what comes next
        self.select(torch.arange(len(prompts)).repeat_interleave(copies))

    def select(self, sequences: Tensor) -> None:
        """Go on with these sequences only. An index may repeat."""
        self._cache.reorder_cache(sequences)
        self._mask = self._mask[sequences]
        self.logits = self.logits[sequences]

    def extend(self, tokens: Tensor) -> None:
        """Append [sequence, position] tokens. `logits` then says what follows each of them."""
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        self.logits = self._forward(tokens, keep=tokens.shape[1])

    def _forward(self, tokens: Tensor, keep: int) -> Tensor:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)  # padding on the left takes none
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions[:, -tokens.shape[1] :],
            use_cache=True,
            logits_to_keep=keep,
            **{self._cache_name: self._cache},
        )
        self._cache = output[self._cache_name]
        return cast(Tensor, output.logits[:, -keep:])


def token_log_probs(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).log_softmax(dim=-1).gather(-1, tokens[..., None]).squeeze(-1)


def micro_batches(rows: Sequence[int], costs: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Runs of `rows` that cost at most `budget` once padded to their dearest. A dearer row goes alone."""
    batch: list[int] = []
    for row in rows:
        if batch and (len(batch) + 1) * max(costs[other] for other in [*batch, row]) > budget:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def load_tokenizer(folder: Path) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def encode(tokenizer: transformers.PreTrainedTokenizerBase, prompt: str, *, chat: bool) -> list[int]:
    templated = chat and bool(tokenizer.chat_template)
    if templated:
        messages = [{"role": "user", "content": prompt}]
        prompt = str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    return list(tokenizer.encode(prompt, add_special_tokens=not templated, verbose=False))
