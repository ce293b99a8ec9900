"""What a user asks for, and the specification that it comes to."""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from . import inputs

FORMAT = 1


class Environment:
    """A Python environment for `spawn(python=...)`, which uv builds once on each host.

    `packages` are requirements, such as "numpy<2", or paths of wheels. `project` is a folder with a
    pyproject.toml, installed with its `extras`, and from its uv.lock if it has one. `python` is a version
    such as "3.12"; by default it is the driver's own interpreter, unless the project excludes that.
    """

    __module__ = "shoal"

    def __init__(
        self,
        packages: Iterable[str | os.PathLike[str]] = (),
        *,
        project: str | os.PathLike[str] | None = None,
        extras: Iterable[str] = (),
        python: str | None = None,
    ) -> None:
        anchored = dict(map(inputs.anchored, _words("packages", packages)))
        self._packages = tuple(anchored)
        self._archives = tuple(filter(None, anchored.values()))
        self._extras = _words("extras", extras)
        self._project = None if project is None else os.path.realpath(os.path.expanduser(project))
        self._python = python

        if self._project is None:
            if self._extras:
                raise ValueError(
                    f"The extras {list(self._extras)} need a project. A package's own go in its "
                    f"requirement, as in 'name[{self._extras[0]}]'."
                )
        elif not os.path.isfile(os.path.join(self._project, "pyproject.toml")):
            raise ValueError(f"The project {self._project} is not a folder with a pyproject.toml.")
        if python is not None:
            if not isinstance(python, str):
                raise TypeError(f"python must be a string such as '3.12', not {python!r}.")
            if not re.fullmatch(r"3\.[0-9]+(\.[0-9]+)?", python):
                raise ValueError(
                    f"python must be a version such as '3.12', not {python!r}. "
                    "To use an interpreter as it is, give its path to spawn(python=...)."
                )
            if int(python.split(".")[1]) < 11:
                raise ValueError(f"Workers need Python 3.11 or later, not {python}.")

    def __repr__(self) -> str:
        options = {"project": self._project, "extras": list(self._extras), "python": self._python}
        parts = [repr(list(self._packages))] if self._packages else []
        parts += [f"{name}={value!r}" for name, value in options.items() if value]
        return f"Environment({', '.join(parts)})"

    def _specification(self) -> dict[str, Any]:
        """All that decides the result, as it is now."""
        files = [*self._archives, *(inputs.project_files(self._project) if self._project else ())]
        return {
            "format": FORMAT,
            "packages": sorted(self._packages),
            "project": self._project,
            "extras": sorted(self._extras),
            "python": _python_of(self._python),
            "machine": os.uname().machine,
            "files": inputs.file_hashes(files),
            "variables": inputs.variable_hashes(),
            "settings": inputs.settings_hashes(),
        }


def _python_of(asked: str | None) -> dict[str, Any]:
    own = ".".join(map(str, sys.version_info[:3]))
    is_own = asked is None or f"{own}.".startswith(f"{asked}.")
    base = getattr(sys, "_base_executable", sys.executable)
    return {
        "asked": asked,
        "version": own if is_own else asked,
        "implementation": sys.implementation.name,
        "executable": os.path.realpath(base) if is_own else None,
    }


def _words(name: str, given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list, such as [{given!r}], not {given!r} alone.")
    words = []
    for item in given:
        word = os.path.abspath(os.path.expanduser(item)) if isinstance(item, os.PathLike) else item
        if not isinstance(word, str):
            raise TypeError(f"{name} must hold strings, not {item!r}.")
        word = word.strip()
        if not word or not word.isprintable():
            raise ValueError(f"{name} holds {item!r}. Each entry must be one line of text.")
        if word.startswith("-"):
            raise ValueError(
                f"{name} holds the option {word!r}. Give uv its options in variables, such as UV_INDEX, "
                "or in a project's pyproject.toml."
            )
        words.append(word)
    return tuple(dict.fromkeys(words))
