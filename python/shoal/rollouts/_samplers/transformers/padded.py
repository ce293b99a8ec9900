"""Runs any model with its own attention and cache, in a padded batch for the groups that start together."""

import inspect
from typing import Any

import torch
from torch import Tensor

from shoal.rollouts._samplers.transformers.sequences import Group, Sequence


class _Batch:
    def __init__(self, model: Any, groups: list[Group]) -> None:
        self._model = model
        # transformers renamed it, and a model ignores keywords that it doesn't know.
        self._name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache: Any = None
        self.members = [one for group in groups for one in group]
        self.width = _width(groups)

        prompts = [group[0].request.prompt for group in groups]
        longest = max(map(len, prompts))
        self._mask = self._tensor([[0] * (longest - len(one)) + [1] * len(one) for one in prompts])
        self.first_logits = self._forward(self._tensor([[0] * (longest - len(one)) + one for one in prompts]))
        self._select([owner for owner, group in enumerate(groups) for _ in group])

    def decode(self) -> Tensor:
        tokens = self._tensor([one.tokens[-1:] for one in self.members])
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return self._forward(tokens)

    def drop(self, ended: set[Sequence]) -> None:
        rows = [row for row, one in enumerate(self.members) if one not in ended]
        if 0 < len(rows) < len(self.members):
            self._select(rows)
        self.members = [self.members[row] for row in rows]

    def _select(self, rows: list[int]) -> None:
        self._cache.reorder_cache(self._tensor(rows))
        self._mask = self._mask[rows]

    def _forward(self, tokens: Tensor) -> Tensor:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)  # padding takes none
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions[:, -tokens.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self._name: self._cache},
        )
        self._cache = output[self._name]
        logits: Tensor = output.logits[:, -1]
        return logits

    def _tensor(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, device=self._model.device)


class PaddedRunner:
    """Has the methods of `PagedRunner`. A prompt is computed once, but stored for each sequence."""

    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._most = model, tokens
        self._batches: list[_Batch] = []
        self._added: list[Group] = []

    @staticmethod
    def tokens_in(memory: int, model: Any) -> int:
        """Cautiously, as if every layer had a key and a value of the model's whole width."""
        config = model.config.get_text_config()
        return int(memory // (2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize))

    def cost(self, group: Group) -> tuple[int, bool]:
        used, groups = sum(len(batch.members) * batch.width for batch in self._batches), [*self._added, group]
        return len(group[0].request.prompt), used + sum(map(len, groups)) * _width(groups) <= self._most

    def add(self, group: Group) -> None:
        self._added.append(group)

    def prefill(self) -> Tensor:
        self._batches.append(_Batch(self._model, self._added))
        self._added = []
        return self._batches[-1].first_logits

    def decode(self, running: list[Sequence]) -> Tensor:
        """`running` is in the order of starting, as the batches' members are."""
        return torch.cat([batch.decode() for batch in self._batches])

    def drop(self, ended: list[Sequence]) -> None:
        gone = set(ended)
        for batch in self._batches:
            batch.drop(gone)
        self._batches = [batch for batch in self._batches if batch.members]

    def weights_changed(self) -> None:
        """It keeps nothing for later requests."""

    def clear(self) -> None:
        self._added.clear()
        self._batches.clear()


def _width(groups: list[Group]) -> int:
    requests = [one.request for group in groups for one in group]
    return max(len(one.prompt) for one in requests) + max(one.max_tokens for one in requests)
