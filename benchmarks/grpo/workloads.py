"""The work that both systems do: its sizes, prompts and reward, and a model that needs no download."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

GROUP = 8
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    title: str
    new_tokens: int
    steps: int  # that are timed
    warm_up: int = 0  # steps before those
    prompts: int = 4

    @property
    def all_steps(self) -> int:
        return self.warm_up + self.steps


WORKLOADS = {
    "short": Workload("Up to 128 tokens", 128, steps=2),
    "ragged": Workload("Up to 512 tokens", 512, steps=1),
}
ON_A_GPU = Workload("1,024 tokens", 1024, steps=1, warm_up=1, prompts=8)
TRY_OUT = Workload("8 tokens", 8, steps=1, warm_up=1, prompts=2)


@dataclass(frozen=True)
class Step:
    tokens: int  # of its completions
    seconds: float
    sampling: float  # of those seconds
    training: float


def noise(completions: list[object], **_: object) -> list[float]:
    """The reward. Every completion has an advantage, so none can be skipped."""
    return [random.random() for _ in completions]


def questions(data: Path | None, count: int) -> list[str]:
    """The first of a file in GSM8K's form, or else word problems of about their length."""
    if data is None:
        return [_word_problem(random.Random(seed)) for seed in range(count)]
    rows = [json.loads(line) for line in data.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if len(rows) < count:
        raise ValueError(f"{count} questions are needed, and it has {len(rows)}")
    return [row["question"] for row in rows[:count]]


def as_row(question: str) -> dict[str, object]:
    return {"prompt": [{"role": "user", "content": question}]}


def _word_problem(rng: random.Random) -> str:
    name, things = rng.choice(["Ann", "Omar", "Mei", "Luis"]), rng.choice(["pears", "stamps", "candles"])
    events = [
        f"On Monday {name} sells {rng.randint(5, 20)} of them for ${rng.randint(2, 9)} each.",
        f"A neighbour brings {rng.randint(2, 6)} more bags, with {rng.randint(3, 12)} {things} in each.",
        f"Every day for a week, {name} gives {rng.randint(2, 4)} to a friend.",
        f"Then {rng.randint(2, 9)} are lost on the way to the market.",
    ]
    start = f"{name} has {rng.randint(6, 12)} boxes of {rng.randint(10, 30)} {things}."
    return " ".join([start, *rng.sample(events, rng.randint(1, 4)), f"How many {things} are left?"])


def save_random_model(folder: Path, texts: list[str], *, tiny: bool) -> None:
    """In the shape of Qwen2.5-0.5B. It hardly ever draws its stop token."""
    import tokenizers
    import torch
    import transformers

    size, width, inner, layers = (1024, 128, 256, 2) if tiny else (151_936, 896, 4864, 24)
    known = ["<end>", "<unknown>", *sorted({word for text in texts for word in text.split()})]
    vocabulary = {word: at for at, word in enumerate(known + [f"w{at}" for at in range(len(known), size)])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template="{{ messages[-1].content }}"
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
