"""For `--agent`. They use urllib, since every restart of a worker would take a second to import openai."""

import asyncio
import json
import os
import urllib.request
from pathlib import Path

from mishaps import suffer


def _ask(messages, base_url, api_key):
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(
        f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"}
    )
    with urllib.request.urlopen(request) as answer:
        return json.load(answer)["choices"][0]["message"]


def plain(row, base_url, api_key):
    messages = [{"role": "user", "content": row["prompt"]}]
    if "example" in row:
        messages += [{"role": "assistant", "content": "Like this?"}, {"role": "user", "content": "Yes."}]
    for _ in range(row.get("turns", 1)):
        messages += [_ask(messages, base_url, api_key), {"role": "user", "content": "Go on."}]
    if "tell" in row:
        Path(row["tell"]).write_text(f"{base_url} {api_key}")
    suffer(row.get("mishap"), row.get("marker"))
    return row.get("returns", 1)


async def on_the_loop(row, base_url, api_key):
    await asyncio.to_thread(_ask, [{"role": "user", "content": row["prompt"]}], base_url, api_key)
    await asyncio.sleep(row.get("seconds", 0))
    suffer(row.get("mishap"))
    return 1


def untraced(row, base_url, api_key):
    return plain(row, base_url, api_key) * float(os.environ["OPENAI_AGENTS_DISABLE_TRACING"])


def replies(completions, **_):
    return [sum(one["role"] == "assistant" for one in messages) for messages in completions]
