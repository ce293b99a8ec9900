"""Puts a parent over the workers of every runtime environment that this process gives to Ray."""

import functools
import shlex
from typing import Any

from shoal.integrations._interface import require

_MODULE = "shoal.integrations.watch"


def require_ray() -> None:
    interface = {
        "ray._private.worker:_changeproctitle": ["title", "next_title"],
        "ray._private.utils:format_error_message": [],
        "ray.runtime_env:RuntimeEnv.serialize": ["self"],
        "ray.runtime_env:RuntimeEnv.py_executable": [],
    }
    require("Ray", interface)


def watched(environment: dict[str, Any], python: str) -> dict[str, Any]:
    """`python` has Shoal on this host."""
    own = environment.get("py_executable") or ""
    if _MODULE in own:
        return environment
    if environment.get("container") or environment.get("image_uri"):
        return {**environment, "py_executable": None}  # Ray refuses the two together, even if inherited
    # Ray gives this to a shell on the worker's host, where Python may be somewhere else.
    launcher = f'"$(command -v {shlex.quote(python)} || echo python3)" -P -m {_MODULE}'
    return {**environment, "py_executable": f"{launcher} {own}".rstrip()}


@functools.cache
def cover_actors(python: str) -> None:
    """Most inherit the job's `py_executable`. One that an actor or task names would replace it."""
    from ray.runtime_env import RuntimeEnv

    serialize = RuntimeEnv.serialize

    def serialize_watched(environment: Any) -> str:
        if any(map(environment.get, ("py_executable", "container", "image_uri"))):
            changed = RuntimeEnv()
            dict.update(changed, watched(dict(environment), python))
            environment = changed
        return serialize(environment)

    RuntimeEnv.serialize = serialize_watched  # type: ignore[method-assign,assignment]
