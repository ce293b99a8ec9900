"""How fast the processor multiplies matrices, and how much of that a step cannot do without."""

import timeit

import torch
import transformers

from benchmarks.grpo.workloads import as_row

SIDE = 2048


def matrix_speed() -> float:
    """Operations a second, at best, in the faster of float32 and bfloat16."""
    return 2 * SIDE**3 / min(map(_seconds_to_multiply, (torch.float32, torch.bfloat16)))


def _seconds_to_multiply(dtype: torch.dtype) -> float:
    left, right = torch.randn(2, SIDE, SIDE, dtype=dtype)
    return min(timeit.repeat(lambda: torch.nn.functional.linear(left, right), number=1, repeat=10))


def forward_operations(model: str, questions: list[str], completion_tokens: int) -> int:
    """In the linear layers, with each prompt read once and no padding. Training takes three times as many."""
    with torch.device("meta"):
        shape = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    weights = sum(layer.weight.numel() for layer in shape.modules() if isinstance(layer, torch.nn.Linear))
    prompts = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        [as_row(question)["prompt"] for question in questions], add_generation_prompt=True, return_dict=False
    )
    below_head = weights - shape.get_output_embeddings().weight.numel()
    return 2 * (below_head * sum(map(len, prompts)) + weights * completion_tokens)
