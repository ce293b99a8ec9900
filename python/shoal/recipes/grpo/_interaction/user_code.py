"""Loads and checks what `--tools`, `--environment` and `--agent` name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from shoal.recipes import BadInput
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._rewards.reward_files import find, load

Function: TypeAlias = Callable[..., Any]


class UserCode:
    def __init__(self, options: Options) -> None:
        self.functions: dict[str, Function] = {}
        for reference in options.tool_functions:
            found = find(reference)
            for function in found if isinstance(found, list | tuple) and found else [found]:
                if isinstance(function, type) or not (callable(function) and hasattr(function, "__name__")):
                    advice = ". For a class, use --environment" * isinstance(function, type)
                    raise BadInput(f"--tools {reference} must be a function or a list of them{advice}")
                if self.functions.setdefault(function.__name__, function) is not function:
                    raise BadInput(f"--tools: two are named {function.__name__!r}. Rename one")
        # By the name that a row's `environment` has. The only one needs none.
        self.factories = _factories(options.environment) if options.environment and not options.server else {}
        self.agent = _agent(options.agent) if options.agent else None

    def tools_of(self, environment: Any) -> dict[str, Function]:
        """With its public methods. They are listed on its class, so that no property is evaluated."""
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        methods = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
        if twice := self.functions.keys() & methods:
            raise BadInput(
                f"{min(twice)!r} is both one of --tools and a method of the environment. Rename one"
            )
        return self.functions | {name: getattr(environment, name) for name in methods}

    def choice_in(self, row: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """The name of the row's environment, and the arguments for its `reset`."""
        arguments = dict(row)
        return None if None in self.factories else arguments.pop("environment"), arguments


def _factories(reference: str) -> dict[str | None, Function]:
    found = find(reference)
    factories = dict(found) if isinstance(found, Mapping) and found else {None: found}
    if not all(callable(one) and isinstance(name, str | None) for name, one in factories.items()):
        raise BadInput(
            f"--environment {reference} must be a class, a function that makes an instance, "
            "or a dict of those by name"
        )
    return factories


def _agent(reference: str) -> Function:
    function = load(reference)
    try:
        inspect.signature(function).bind("row", "base_url", "api_key")
    except TypeError as error:
        raise BadInput(f"--agent {reference} must take (row, base_url, api_key): {error}") from None
    return function
