"""Teaches SmolLM2-135M to turn a sentence into a JSON record.

    python examples/extract_json.py            # a few minutes on two cores
    python examples/extract_json.py --no-push  # takes any flag of `shoal grpo`

For "At 66, Ed moved to Vienna to work as a baker." the right reply is
{"name": "Ed", "job": "baker", "city": "Vienna", "age": 66}

At first the model copies values from its instruction's example, chats, or lays the record out in another way.
The held-out `exact` is its accuracy.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

Choices = dict[str, Sequence[object]]
Replies = list[list[dict[str, str]]]  # each is one message

NAMES = """
    Adam Alice Amy Ben Beth Carl Chris Dan Diana Ed Emma Eric Frank Grace Greg Helen Henry Jack Jane Joe
    Julia Kate Ken Laura Leo Lisa Lucy Maria Mark Max Nick Oscar Paul Peter Rose Ruth Ryan Sam Sara Tim
"""
JOBS = """
    nurse teacher pilot farmer lawyer baker doctor dentist painter writer chef driver
    singer soldier banker dancer judge tailor waiter poet coach miner priest sailor
"""
CITIES = """
    Paris Rome Berlin Madrid Oslo Vienna Dublin Lisbon Cairo Tokyo Boston Denver
    Sydney Toronto Delhi Lima London Moscow Athens Chicago Seattle Prague Miami Beijing
"""
FACTS: Choices = {"name": NAMES.split(), "job": JOBS.split(), "city": CITIES.split(), "age": range(31, 81)}
SENTENCES = [
    "{name} is a {job} in {city}, aged {age}.",
    "In {city} we met {name}, a {age}-year-old {job}.",
    "At {age}, {name} moved to {city} to work as a {job}.",
    "Our {job}, {name}, is {age} and comes from {city}.",
]
INSTRUCTION = 'Reply with JSON like {"name": "Bob", "job": "cook", "city": "York", "age": 30}'
SETTINGS = "--steps=16 --prompts=4 --group=8 --max-new-tokens=30 --temperature=0.8 --lr=2e-5"


def exact(completions: Replies, answer: list[str], **_: object) -> list[float]:
    """The whole reply, to the letter."""
    return [float(reply[0]["content"] == wanted) for reply, wanted in zip(completions, answer, strict=True)]


def facts(completions: Replies, answer: list[str], **_: object) -> list[float]:
    """The share of the four that are right and in place. Partial credit tells wrong replies apart."""
    pairs = zip(completions, answer, strict=True)
    return [len(stated(reply[0]["content"]) & stated(wanted)) / len(FACTS) for reply, wanted in pairs]


def all_facts(completions: Replies, answer: list[str], **_: object) -> list[float]:
    """Only watched. What follows the facts does not count, so learning to stop cannot raise it."""
    return [float(share == 1) for share in facts(completions, answer)]


def stated(text: str) -> set[tuple[int, str]]:
    """Each key and its value, numbered."""
    return set(enumerate(re.findall(r'"\w+": (?:"[^"]*"|\d+)', text)))


def write_prompts(path: Path, rows: int, choices: Choices) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            person = {key: rng.choice(values) for key, values in choices.items()}
            turns = {"system": INSTRUCTION, "user": rng.choice(SENTENCES).format(**person)}
            prompt = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"prompt": prompt, "answer": json.dumps(person)}), file=file)


def main(flags: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        train, test = Path(folder, "train.jsonl"), Path(folder, "test.jsonl")
        # They share no name, job, city or age.
        write_prompts(train, 1000, {key: values[::2] for key, values in FACTS.items()})
        write_prompts(test, 100, {key: values[1::2] for key, values in FACTS.items()})
        command = [sys.executable, "-m", "shoal", "grpo", f"--data={train}", f"--eval-data={test}"]
        for reward, weight in ("exact", 1), ("facts", 1), ("all_facts", 0):
            command += [f"--reward={__file__}:{reward}", f"--reward-weight={weight}"]
        return subprocess.call([*command, *SETTINGS.split(), "--checkpoint-every=0", *flags])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
