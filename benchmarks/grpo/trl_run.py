"""TRL's GRPOTrainer, on the same work."""

import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.grpo.workloads import GROUP, LEARNING_RATE, Step, Workload, as_row, noise


class Timer(transformers.TrainerCallback):
    """The call of the reward divides a step into sampling and training."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._began = time.perf_counter()

    def reward(self, completions: list[object], completion_ids: list[list[int]], **_: object) -> list[float]:
        self._sampled, self._tokens = time.perf_counter(), sum(map(len, completion_ids))
        return noise(completions)

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        sampling, training = self._sampled - self._began, time.perf_counter() - self._sampled
        self.steps.append(Step(self._tokens, sampling + training, sampling, training))


def train(
    model: str, questions: list[str], workload: Workload, device: str, folder: Path, way: dict[str, Any]
) -> list[Step]:
    if device == "cuda":  # small passes suit a CPU's caches, and would leave a GPU idle
        way = way | {"per_device_train_batch_size": 16}
    else:  # its paged cache would take half of the host's memory
        paging = {"max_memory_percent": 0.15, "page_size": 32, "max_batch_tokens": 512}
        way = way | {"transformers_continuous_batching_config": paging}
    settings = trl.GRPOConfig(
        output_dir=str(folder / "out"),
        use_cpu=device == "cpu",
        report_to="none",
        save_strategy="no",
        loss_type="grpo",
        max_steps=workload.all_steps,
        gradient_accumulation_steps=workload.prompts * GROUP // way["per_device_train_batch_size"],
        num_generations=GROUP,
        max_completion_length=workload.new_tokens,
        learning_rate=LEARNING_RATE,
        **way,
    )
    timer, rows = Timer(), datasets.Dataset.from_list(list(map(as_row, questions)))
    trainer = trl.GRPOTrainer(model, timer.reward, settings, rows, callbacks=[timer])
    # Shoal's sampler, too, has answered a prompt before its first step.
    trainer.model.generate(torch.ones(1, 8, dtype=torch.int64, device=trainer.model.device), max_new_tokens=8)
    trainer.train()
    return timer.steps
