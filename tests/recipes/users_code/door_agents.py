"""The game of doors.py, played by openai-agents."""

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)


async def run(row, base_url, api_key):
    opened = []

    @agents.function_tool
    def open_door(door: int) -> str:
        """Opens a door."""
        opened.append(door)
        return f"Door {door} is open."

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        model = agents.OpenAIChatCompletionsModel("gpt", client)
        agent = agents.Agent(name="Player", instructions="Find the prize.", model=model, tools=[open_door])
        try:
            if row["prompt"].endswith(("0.", "2.", "4.", "6.", "8.")):
                await agents.Runner.run(agent, row["prompt"], max_turns=2)
            else:
                async for _ in agents.Runner.run_streamed(agent, row["prompt"], max_turns=2).stream_events():
                    pass
        except agents.MaxTurnsExceeded:
            pass
    return float(opened[:1] == [row["prize"]])
