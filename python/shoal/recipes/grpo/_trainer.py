"""The trainer mesh's actor: a data-parallel replica, or an FSDP shard."""

import math
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.checkpoint import state_dict_saver

import shoal
from shoal.recipes._process_group import init_process_group
from shoal.recipes.grpo import _checkpoint
from shoal.recipes.grpo._batch import Batch
from shoal.recipes.grpo._loss import LogProbs, token_losses
from shoal.recipes.grpo._micro_batches import MicroBatch, micro_batches
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._parallel import Replicated, Sharded, whole
from shoal.recipes.grpo._policy import Policy, inference_dtype
from shoal.recipes.grpo._pretrained import Pretrained
from shoal.recipes.grpo._variants import variant_of

_MAX_GRADIENT_NORM = 1.0
_GENERATION_CONFIG = "generation_config.json"


class Trainer(Policy):
    def __init__(self, start: Pretrained, options: Options) -> None:
        # Small updates round to nothing in 16 bits. peft keeps adapters in float32 whatever their base has.
        is_frozen = options.lora and not options.fsdp
        super().__init__(start, options, inference_dtype(options) if is_frozen else torch.float32)
        self.autocasts &= not options.fsdp  # whose own casts, unlike these, are freed after each layer
        self._start, self._variant = start, variant_of(options)
        # Named, since torch would pick NCCL alone on a host with GPUs, and checkpoints need gloo.
        init_process_group("gloo" if options.device == "cpu" else "cpu:gloo,cuda:nccl")
        self._parallel = (Sharded if options.fsdp else Replicated)(self.model, self.device)
        self._optimizer = torch.optim.Adam(self.trained().values(), options.lr, (0.9, 0.99), fused=True)
        for weight in self.trained().values():  # now, so that a checkpoint has somewhere to load into
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[weight] = {"step": torch.zeros((), device=self.device), **moments}

    def step(self, batch: Batch) -> dict[str, float]:
        """Learn from this rank's rows. Every rank returns the whole batch's figures, of the last update."""
        started = time.perf_counter()
        parts = list(micro_batches(batch, self.options.micro_batch_tokens))
        idle_passes = self._parallel.passes(len(parts)) - len(parts)
        old_log_probs: dict[int, Tensor] = {}

        for _ in range(self.options.updates):
            self._parallel.zero_gradients()
            totals = torch.zeros(5)
            for index, part in enumerate(parts):
                log_probs = self.log_probs(batch, part)
                totals += self._learn(
                    batch, part, log_probs, old_log_probs.setdefault(index, log_probs.detach())
                )
            for _ in range(idle_passes):
                nothing = torch.zeros(1, 2, dtype=torch.int64, device=self.device)[:, : batch.tokens.shape[2]]
                torch.autograd.backward(0 * self.continued([[0]], nothing[:, 0], nothing).sum())
            self._parallel.add_up_gradients()
            norm = self._parallel.clip_gradients(_MAX_GRADIENT_NORM)
            if not math.isfinite(norm):
                raise shoal.Error(f"the gradient's norm is {norm}. Try a lower --lr")
            self._optimizer.step()

        self.steps_learnt += 1
        if self.options.colocate or self.options.kl or self.options.teacher:
            torch.cuda.empty_cache()  # for the roles that share this GPU
        dist.all_reduce(totals)
        loss, kl, clipped, drift, tokens = totals.tolist()
        return {
            "loss": loss,
            **({"kl": kl / max(tokens, 1)} if self.options.kl else {}),
            "clipped": clipped / max(tokens, 1),
            "drift": drift / max(tokens, 1),
            "gradient_norm": norm,
            "seconds/in_trainers": time.perf_counter() - started,
        }

    def _learn(self, batch: Batch, part: MicroBatch, new: Tensor, old: Tensor) -> Tensor:
        """Add to the gradient. Returns the sums behind a step's figures."""
        columns = batch.sampled_log_probs, batch.reference_log_probs, batch.advantages, batch.lengths
        sampled, reference, advantages, lengths = (part.take(column, self.device) for column in columns)
        log_probs = LogProbs(new, old, sampled, reference, part.take(batch.teacher_log_probs, self.device))
        tokens = token_losses(log_probs, advantages, lengths, self._variant, self.options.kl)
        loss = tokens.loss.sum(dim=1) @ part.take(batch.weights, self.device)
        torch.autograd.backward(loss * self._parallel.loss_scale)
        sums = loss, tokens.kl.sum(), tokens.clipped.sum(), tokens.drift.sum(), lengths.sum()
        return torch.stack(sums).detach().cpu()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def save_checkpoint(self, folder: Path) -> None:
        state_dict_saver.save(self._state(), checkpoint_id=folder)

    def load_checkpoint(self, folder: Path) -> None:
        """It may be from any number of trainers, sharded or not."""
        _checkpoint.load(self._state(), folder)

    def save_model(self, folder: Path) -> None:
        """For `from_pretrained`. Every rank must call it."""
        is_first, state = dist.get_rank() == 0, {}
        tensors = self.trained() if self.adapted else self.model.state_dict(keep_vars=True)
        copies: dict[int, Tensor] = {}  # tied weights share one, so that it is written once
        for name, tensor in tensors.items():
            gathered = whole(tensor.detach())
            if is_first:
                state[name] = copies.setdefault(id(tensor), gathered.cpu())
        if not is_first:
            return
        if self.adapted:
            state = {f"base_model.model.{name}": tensor for name, tensor in state.items()}
            # Left to decide that, peft would ask the hub for the base model's vocabulary.
            self.adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        else:
            self._save_whole(folder, state)
        self._start.tokenizer().save_pretrained(folder)

    def _save_whole(self, folder: Path, state: dict[str, Tensor]) -> None:
        # transformers loads generation settings that it refuses to save, so their file is copied as it is.
        self.model.generation_config = transformers.GenerationConfig()  # type: ignore[no-untyped-call]
        self.model.save_pretrained(folder, state_dict=state)
        (folder / _GENERATION_CONFIG).unlink(missing_ok=True)
        if (original := self._start.folder / _GENERATION_CONFIG).is_file():
            shutil.copyfile(original, folder / _GENERATION_CONFIG)

    def _state(self) -> dict[str, Any]:
        adam = {name: self._optimizer.state[weight] for name, weight in self.trained().items()}
        return {"weights": self.weights(), "adam": adam}
