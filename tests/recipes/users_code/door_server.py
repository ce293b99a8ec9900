"""The game of doors.py as an OpenEnv server, with MCP tools or with an action of its own.

Its arguments are the kind, how many sessions it has, and a listening socket's descriptor.
"""

import os
import random
import sys
import time

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)


class Open(Action):
    """Opens a door."""

    door: int


class View(Observation):
    text: str


class Stepped(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, prize=None):
        self._prize = prize
        return View(text=f"This is house {random.Random(seed).randrange(10**6)}.", metadata={"prize": prize})

    def step(self, action):
        match action.door:
            case 0:
                return View(text="That is the hall.", reward=0.25)
            case 3:
                raise ValueError("that door is painted on")
            case 4:
                time.sleep(3)
            case 5:
                os._exit(1)
        return View(text=f"Door {action.door} is open.", reward=float(action.door == self._prize), done=True)

    @property
    def state(self):
        return State()


class WithTools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("doors")

        @server.tool
        def open_door(door: int) -> str:
            """Opens a door."""
            if door == 3:
                raise ValueError("that door is painted on")
            self._opened.append(door)
            return f"Door {door} is open."

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **row):
        self._prize, self._opened = row.get("prize"), []
        return Observation()

    async def step_async(self, action, timeout_s=None, **more):
        observation = await super().step_async(action, timeout_s, **more)
        if self._opened:
            observation.reward, observation.done = float(self._opened == [self._prize]), True
        return observation

    def _step_impl(self, action, timeout_s=None, **more):
        raise ValueError("this environment has only tools")

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    kinds = {"stepped": (Stepped, Open, View), "tools": (WithTools, CallToolAction, CallToolObservation)}
    app = create_app(*kinds[sys.argv[1]], max_concurrent_envs=int(sys.argv[2]))
    uvicorn.run(app, fd=int(sys.argv[3]), log_level="warning")
