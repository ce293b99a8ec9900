"""The trainer mesh's actor: one data-parallel replica."""

import math
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.recipes.grpo.loss import completion_losses, group_advantages
from shoal.recipes.grpo.options import Options
from shoal.recipes.grpo.policy import Continuation, Policy, micro_batches, token_log_probs
from shoal.recipes.grpo.progress import StepStats
from shoal.recipes.grpo.rollouts import Rollouts

_TOKENS_AT_ONCE = 1024  # bounds the activations kept for the backward pass
_MAX_GRADIENT_NORM = 1.0


class Trainer(Policy):
    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder, options)
        # Named because the model is on the CPU, and torch would pick NCCL alone on a host with GPUs.
        dist.init_process_group("gloo")
        parameters = list(self.model.parameters())
        self._optimizer = torch.optim.Adam(parameters, lr=options.lr, betas=(0.9, 0.99), fused=True)
        # All gradients are views of one buffer: one all-reduce, which a rank with no rows can join too.
        sizes = [parameter.numel() for parameter in parameters]
        self.gradient = torch.zeros(sum(sizes))
        for parameter, piece in zip(parameters, torch.split(self.gradient, sizes), strict=True):
            parameter.grad = piece.view_as(parameter)

    def step(self, rollouts: Rollouts) -> StepStats:
        """One update, from this rank's share of the rows. Every rank returns the whole batch's figures."""
        rewards = torch.from_numpy(rollouts.rewards)
        totals = torch.tensor([rewards.numel(), float(rewards.sum()), float(rollouts.lengths.sum())])
        dist.all_reduce(totals)
        completions, reward, tokens = totals.tolist()

        advantages = group_advantages(rewards)
        # A group of equal rewards has no advantages, hence no gradient to compute.
        useful = [row for row, group in enumerate(advantages) if group.any()]
        costs = [
            len(prompt) + len(lengths) * int(lengths.max())
            for prompt, lengths in zip(rollouts.prompts, rollouts.lengths, strict=True)
        ]
        self.gradient.zero_()
        for rows in micro_batches(useful, costs, _TOKENS_AT_ONCE):
            # Over the whole batch's completions, so that the ranks' gradients add up to that of its mean.
            loss = self._losses(rollouts, advantages, rows).sum() / completions
            torch.autograd.backward(loss)
        dist.all_reduce(self.gradient)

        norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM))
        if not math.isfinite(norm):
            raise FloatingPointError(f"the gradient's norm is {norm}. Try a lower --lr")
        self._optimizer.step()
        return StepStats(reward=reward / completions, length=tokens / completions, gradient_norm=norm)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _losses(self, rollouts: Rollouts, advantages: Tensor, rows: list[int]) -> Tensor:
        lengths = torch.from_numpy(rollouts.lengths[rows]).flatten()
        width = int(lengths.max())
        tokens = torch.from_numpy(rollouts.tokens[rows, :, :width]).flatten(0, 1)
        old_log_probs = torch.from_numpy(rollouts.log_probs[rows, :, :width]).flatten(0, 1)

        sequences = Continuation(self.model, [rollouts.prompts[row] for row in rows], advantages.shape[1])
        logits = sequences.logits
        if width > 1:
            sequences.extend(tokens[:, :-1])
            logits = torch.cat([logits, sequences.logits], dim=1)
        log_probs = token_log_probs(logits, tokens, self.options.temperature)
        return completion_losses(log_probs, old_log_probs, advantages[rows].flatten(), lengths)
