"""TRL's GRPOTrainer with the settings, prompts and order of a Shoal run."""

import time
from typing import Any

import datasets
import torch
import transformers
import trl

from shoal.recipes.grpo import Options
from shoal.recipes.grpo._answers import is_correct
from shoal.recipes.grpo._problem import Problem
from shoal.recipes.grpo._prompt_order import PromptOrder
from shoal.recipes.grpo._tasks import built_in_task


def reward(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return list(map(float, map(is_correct, completions, answer)))


def accuracy(model: Any, tokenizer: Any, problems: list[Problem], longest: int) -> float:
    prompts = tokenizer([problem.prompt for problem in problems], padding=True, return_tensors="pt")
    tokens = model.generate(**prompts, max_new_tokens=longest, do_sample=False)[
        :, prompts.input_ids.shape[1] :
    ]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return sum(reward(texts, [str(problem.answer) for problem in problems])) / len(problems)


def train(options: Options) -> tuple[float, float, float]:
    """Returns the accuracy before and after, and the seconds in training."""
    task = built_in_task(options)
    problems = [problem for _, batch in PromptOrder(task.train, options).batches() for problem in batch]
    rows = datasets.Dataset.from_list([{"prompt": one.prompt, "answer": one.answer} for one in problems])
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    settings = trl.GRPOConfig(
        output_dir=str(options.out),
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        # Its defaults suit GPUs, and are several times slower here.
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        # As in Shoal's run.
        loss_type="grpo",
        seed=options.seed,
        shuffle_dataset=False,
        max_steps=options.steps,
        per_device_train_batch_size=options.prompts * options.group,
        num_generations=options.group,
        max_completion_length=options.max_new_tokens,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        adam_beta2=0.99,
    )
    trainer = trl.GRPOTrainer(model, reward, settings, rows, processing_class=tokenizer)
    before = accuracy(model, tokenizer, task.held_out, options.max_new_tokens)
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    model.save_pretrained(options.out)
    return before, accuracy(model.train(False), tokenizer, task.held_out, options.max_new_tokens), seconds
