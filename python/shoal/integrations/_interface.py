"""Checks that a framework has what an adapter builds on, whatever its release is called."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence

from shoal import Error

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def require(framework: str, interface: Mapping[str, Sequence[str]]) -> None:
    """Raises one error that lists all that differs.

    Args:
        interface: Names such as "package.module:Class.method". Where one has parameters, it must take all
            of those and need no others. Without any, it need only exist.
    """
    problems = [problem for name, wanted in interface.items() if (problem := _problem(name, wanted))]
    if problems:
        lines = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
        raise Error(
            f"Shoal's adapter does not fit the {framework} that is installed:{lines}\n"
            "docs/frameworks.md names the releases that it was run with."
        )


def _problem(name: str, wanted: Sequence[str]) -> str | None:
    try:
        found = pkgutil.resolve_name(name)
    except ImportError as error:
        return str(error)
    except AttributeError:
        return f"it has no {name}"
    if not wanted:
        return None
    parameters = inspect.signature(found).parameters
    needed = [
        one.name for one in parameters.values() if one.default is one.empty and one.kind not in _VARIADIC
    ]
    if lacking := [one for one in wanted if one not in parameters]:
        return f"{name} does not take {', '.join(lacking)}"
    if added := [one for one in needed if one not in {"self", "cls", *wanted}]:
        return f"{name} also needs {', '.join(added)}"
    return None
