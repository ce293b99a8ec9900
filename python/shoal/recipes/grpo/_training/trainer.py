"""The trainer mesh's actor: a data-parallel replica, or an FSDP shard."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict_saver

from shoal.recipes.grpo._model.pretrained import Pretrained
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._training import checkpoint, saving
from shoal.recipes.grpo._training.batch import Batch
from shoal.recipes.grpo._training.loss import LogProbs, token_losses
from shoal.recipes.grpo._training.micro_batches import MicroBatch
from shoal.recipes.grpo._training.optimizer import Optimizer, learning_rate
from shoal.recipes.grpo._training.scorer import Scorer
from shoal.recipes.grpo._training.variants import variant_of


class Trainer(Scorer):
    def __init__(self, start: Pretrained, options: Options) -> None:
        super().__init__(start, options, learns=True)
        self._start, self._variant = start, variant_of(options)
        self._optimizer = Optimizer(self.trained(), options, self.device)

    def trained(self) -> dict[str, Tensor]:
        """In float32, whatever the model computes in."""
        return self.parallel.trained

    def step(self, batch: Batch) -> dict[str, float]:
        """Learn from this rank's rows. Every rank returns the whole batch's figures, of the last update."""
        started = time.perf_counter()
        parts, idle_passes = self.plan(batch, whole_episodes=self._variant.ratio_per_sequence)
        rate = learning_rate(int(self.steps_learnt) + 1, self.options)
        old_log_probs: dict[int, Tensor] = {}

        for _ in range(self.options.updates):
            self.parallel.zero_gradients()
            totals = torch.zeros(7, device=self.device)
            for index, part in enumerate(parts):
                log_probs, entropy = self.scores(batch, part)
                old = old_log_probs.setdefault(index, log_probs.detach())
                totals += torch.stack([*self._learn(batch, part, log_probs, old), entropy.sum()]).detach()
            for _ in range(idle_passes):
                torch.autograd.backward(self.idle_pass())
            self.parallel.add_up_gradients()
            norm = self._optimizer.step(rate)
            self.parallel.weights_changed()

        self.steps_learnt += 1
        if self.options.colocate or self.options.kl or self.options.teacher:
            torch.cuda.empty_cache()  # for the roles that share this GPU
        dist.all_reduce(totals)
        loss, kl, teacher_kl, clipped, drift, tokens, entropies = totals.tolist()
        return {
            "loss": loss,
            **({"kl": kl / max(tokens, 1)} if self.options.kl else {}),
            **({"teacher_kl": teacher_kl / max(tokens, 1)} if self.options.teacher else {}),
            **({"entropy": entropies / tokens} if tokens else {}),
            "clipped": clipped / max(tokens, 1),
            "drift": drift / max(tokens, 1),
            "gradient_norm": norm,
            "learning_rate": rate,
            "seconds/in_trainers": time.perf_counter() - started,
        }

    def _learn(self, batch: Batch, part: MicroBatch, new: Tensor, old: Tensor) -> tuple[Tensor, ...]:
        """Add to the gradient. Returns the sums behind a step's figures."""
        device, sampled = self.device, part.log_probs("sampler", self.device)
        reference = part.log_probs("reference", device) if self.options.kl else None
        teacher = part.log_probs("teacher", device) if self.options.teacher else None
        advantages, lengths = part.take(batch.advantages, device), torch.from_numpy(part.lengths).to(device)
        log_probs = LogProbs(new, old, sampled, reference, teacher)
        tokens = token_losses(log_probs, advantages, lengths, self._variant, self.options.kl)
        loss = tokens.loss.sum(dim=1) @ part.take(batch.weights, device)
        torch.autograd.backward(loss * self.parallel.loss_scale)
        teacher_kl = loss.new_zeros(()) if teacher is None else (sampled - teacher).sum()  # an estimate
        return loss, tokens.kl.sum(), teacher_kl, tokens.clipped.sum(), tokens.drift.sum(), lengths.sum()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def save_checkpoint(self, folder: Path) -> None:
        state_dict_saver.save(self._state(), checkpoint_id=folder)

    def load_checkpoint(self, folder: Path) -> None:
        """It may be from any number of trainers, sharded or not."""
        checkpoint.load(self._state(), folder)
        self.parallel.weights_changed()

    def save_model(self, folder: Path) -> None:
        saving.save_model(self, self._start, folder)

    def _state(self) -> dict[str, Any]:
        return {"weights": self.weights(), "adam": self._optimizer.state()}
