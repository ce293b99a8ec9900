"""Finds out, before a run starts, which tools its prompts must show.

The user's files are loaded in a process of its own, so that nothing they do stays in the driver.
"""

import asyncio
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoal.recipes import BadInput
from shoal.recipes.grpo._data.problem import Problem, Schema
from shoal.recipes.grpo._interaction.result import Failure
from shoal.recipes.grpo._interaction.runner import attempt
from shoal.recipes.grpo._interaction.user_code import Function, UserCode
from shoal.recipes.grpo._interaction.worker import observation_in
from shoal.recipes.grpo._options import Options


@dataclass(frozen=True)
class Survey:
    # By the name of the environment, which is None unless there are several.
    tools: dict[str | None, list[Schema]] = field(default_factory=lambda: {None: []})
    observation: str = ""  # what the environment said when it was reset for the first row


def survey(options: Options, first: Problem) -> Survey:
    if not (options.tool_functions or options.environment):
        return Survey()
    names = ", ".join(filter(None, [*options.tool_functions, options.environment]))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "survey")).write_bytes(pickle.dumps((options, first)))
        try:
            status = subprocess.call(
                [sys.executable, "-B", "-c", f"import {__name__} as it; it.main({str(file)!r})"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                timeout=max(options.episode_timeout, 60),
            )
        except subprocess.TimeoutExpired as error:
            advice = "If it is only slow, raise --episode-timeout"
            raise BadInput(f"trying out {names} did not end in {error.timeout:g} s. {advice}") from None
        found = pickle.loads(file.read_bytes())
    if isinstance(found, Survey):
        return found
    how = f"signal {-status}" if status < 0 else f"status {status}"
    raise BadInput(found if isinstance(found, str) else f"trying out {names} ended its process with {how}")


def main(file: str) -> None:
    found: Survey | str
    try:
        found = _survey_here(*pickle.loads(Path(file).read_bytes()))
    except BadInput as error:
        found = str(error)
    Path(file).write_bytes(pickle.dumps(found))


def _survey_here(options: Options, first: Problem) -> Survey:
    code = UserCode(options)
    if options.server:
        from shoal.recipes.grpo._interaction.open_env import try_server

        tools, observation = asyncio.run(try_server(options, first))
        if twice := code.functions.keys() & {tool["function"]["name"] for tool in tools}:
            raise BadInput(f"{min(twice)!r} is both one of --tools and a tool of the server. Rename it")
        return Survey({None: _schemas(code.functions) + tools}, observation)
    if not code.factories:
        return Survey({None: _schemas(code.functions)})

    flag = f"--environment {options.environment}"
    made = {name: _called(factory, f"{flag}: cannot make one") for name, factory in code.factories.items()}
    for environment in made.values():
        kind = type(environment).__name__
        if not callable(getattr(environment, "reset", None)):
            raise BadInput(f"{flag}: {kind} has no method reset(self, **row)")
        if not (hasattr(environment, "get_reward") or options.rewards or options.teacher):
            raise BadInput(
                f"{flag}: there is nothing to learn from. Add get_reward() to {kind}, or give --reward"
            )
    tools_by_name = {name: _schemas(code.tools_of(one)) for name, one in made.items()}
    if None not in made and first.row.get("environment") not in list(made):
        return Survey(tools_by_name)  # the row is refused later, with any others
    name, arguments = code.choice_in(first.row)
    what = f"{flag}: reset failed for {first.place}"
    said = observation_in(_called(lambda: made[name].reset(**arguments), what), options)
    if isinstance(said, Failure):
        raise BadInput(f"{what}: {said.cause}")
    return Survey(tools_by_name, said)


def _called(function: Function, what: str) -> Any:
    value = attempt(lambda: asyncio.run(one) if inspect.iscoroutine(one := function()) else one)
    if isinstance(value, Failure):
        raise BadInput(f"{what}: {value.cause}")
    return value


def _schemas(functions: dict[str, Function]) -> list[Schema]:
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = []
    for name, function in functions.items():
        try:
            schema = get_json_schema(function)
        except Exception as error:  # of transformers' two kinds, or from evaluating a type hint
            advice = "A tool needs type hints, and a docstring that has each argument under 'Args:'"
            if inspect.ismethod(function):
                advice += ". Begin a method's name with _ if it is no tool"
            raise BadInput(f"cannot describe the tool {name} to the model: {error}\n{advice}") from None
        schemas.append(schema | {"function": schema["function"] | {"name": name}})
    return schemas
