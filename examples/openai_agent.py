"""Trains SmolLM2-135M inside an agent that is written for OpenAI's API, and knows nothing of Shoal.

    pip install openai
    python examples/openai_agent.py
    python examples/openai_agent.py --steps=2  # takes any flag of `shoal grpo`

The agent asks for a sum. After a wrong answer it says so, and asks once more. docs/agents.md describes
`--agent`.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionMessageParam

SETTINGS = "--steps=6 --prompts=4 --group=6 --max-new-tokens=64 --temperature=0.7 --lr=1e-5"


async def run(row: dict[str, int], base_url: str, api_key: str) -> float:
    """One episode. It earns 1 for the right number at the first try, and a half at the second."""
    messages: list[ChatCompletionMessageParam] = [
        {"role": "system", "content": "Answer with a number only."},
        {"role": "user", "content": f"What is {row['left']} + {row['right']}?"},
    ]
    total = str(row["left"] + row["right"])
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for reward in 1.0, 0.5:
            answer = await client.chat.completions.create(model="policy", messages=messages, max_tokens=16)
            text = answer.choices[0].message.content or ""
            if re.findall(r"\d+", text)[-1:] == [total]:
                return reward
            messages += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": "No. Try again."},
            ]
    return 0.0


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        sums = Path(folder, "sums.json")
        sums.write_text(json.dumps([{"left": a, "right": b} for a in range(2, 20) for b in range(2, 20)]))
        flags = f"--data={sums}", f"--agent={__file__}:run", *SETTINGS.split(), *sys.argv[1:]
        return subprocess.call([sys.executable, "-m", "shoal", "grpo", *flags])


if __name__ == "__main__":
    sys.exit(main())
