"""The uv commands that turn a specification into a virtual environment."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import inputs
from .store import interpreter_in
from .uv import BuildFailed, Uv


def install(prefix: str, specification: Mapping[str, Any]) -> str:
    """Makes an environment that may be renamed, and returns its Python version."""
    project, packages = specification["project"], specification["packages"]
    uv = Uv(project)
    python = _python_option(uv, specification)
    uv.run("venv", "--quiet", "--relocatable", "--prompt=shoal", *python, prefix)
    interpreter = interpreter_in(prefix)
    version = uv.run("python", "find", "--no-project", "--show-version", interpreter).strip()
    into = ["--quiet", "--python", interpreter, "--compile-bytecode"]

    if project:
        pyproject = inputs.pyproject_of(project)
        extras = [f"--extra={extra}" for extra in specification["extras"]]
        if os.path.exists(os.path.join(inputs.workspace_of(project)[0], "uv.lock")):
            uv.run("sync", *into, "--locked", "--no-default-groups", *extras, UV_PROJECT_ENVIRONMENT=prefix)
        else:  # `uv sync` would write a lock
            wanted = pyproject.get("project", {}).get("requires-python")
            if wanted and not _satisfies(uv, interpreter, wanted):
                raise BuildFailed(f"The project {project} requires Python {wanted}, not {version}.")
            is_package = pyproject.get("tool", {}).get("uv", {}).get("package", "build-system" in pyproject)
            itself = ["--editable", project] if is_package else []
            uv.run("pip", "install", *into, "-r", os.path.join(project, "pyproject.toml"), *extras, *itself)
        if packages:
            # Or uv would replace the project's versions to suit them.
            pins = Path(prefix, "project-versions.txt")
            pins.write_text(uv.run("pip", "freeze", "--python", interpreter, "--exclude-editable"))
            into += ["--constraints", pins.as_uri()]  # uv splits a path at its spaces
    if packages:
        uv.run("pip", "install", *into, "--", *packages)
    return version


def _python_option(uv: Uv, specification: Mapping[str, Any]) -> list[str]:
    python, project = specification["python"], specification["project"]
    own = python["executable"]
    if not own or not os.path.exists(own):
        if project and not python["asked"]:
            return []
        return ["--python", f"{python['implementation']}@{python['version']}"]
    if project and not python["asked"]:
        for request in _requests_of(project):
            if not _satisfies(uv, own, request):
                return []  # uv reads the project, and chooses
    return ["--python", own]


def _requests_of(project: str) -> list[str]:
    root, members = inputs.workspace_of(project)
    requests = [
        inputs.pyproject_of(folder).get("project", {}).get("requires-python")
        for folder in {project, root, *members}
    ]
    for pin in (Path(project, ".python-version"), Path(root, ".python-version")):
        if pin.is_file():
            lines = map(str.strip, pin.read_text(errors="replace").splitlines())
            requests.append(next((line for line in lines if line and not line.startswith("#")), None))
            break
    return list(filter(None, requests))


def _satisfies(uv: Uv, interpreter: str, request: str) -> bool:
    """uv decides: it searches a PATH that holds this interpreter alone."""
    with tempfile.TemporaryDirectory(prefix="shoal-") as alone:
        os.symlink(os.path.realpath(interpreter), os.path.join(alone, "python3"))
        try:
            found = uv.run(
                *("python", "find", "--no-project", "--system", "--no-python-downloads", request),
                PATH=alone,
                UV_PYTHON_INSTALL_DIR=os.path.join(alone, "none"),
            )
        except BuildFailed:
            return False
        return os.path.realpath(found.strip()) == os.path.realpath(interpreter)
