"""What AReaL's rollout workers import by name."""

import zlib

import openai

TOKENS = 4


def reward(prompt, completion, *_, **__):
    """Any will do that differs between answers."""
    return zlib.crc32(completion.encode()) / 2**32


class Agent:
    """Knows nothing of AReaL: it takes two turns through OpenAI's client."""

    async def run(self, data, **connection):
        client, messages = openai.AsyncOpenAI(**connection, max_retries=0), list(data["messages"])
        for _ in range(2):
            reply = await client.chat.completions.create(
                model="default", messages=messages, max_completion_tokens=TOKENS, temperature=1, top_p=1
            )
            answer = reply.choices[0].message.content
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Another."}]
        return reward("", answer)
