"""Builds an environment once on this host, and publishes it whole."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import inputs, maintenance
from .install import install
from .store import interpreter_in, key_of
from .use import RECORD
from .uv import BuildFailed


def main(folder: str, specification_json: str) -> None:
    """The whole work of a process that the agent starts."""
    try:
        build(folder, json.loads(specification_json))
    except BuildFailed as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("The build was interrupted.")


def build(folder: str, specification: Mapping[str, Any]) -> str:
    """Returns the interpreter."""
    key = key_of(specification)
    interpreter = interpreter_in(os.path.join(folder, key))
    if os.path.exists(interpreter):
        return interpreter

    def say_so() -> None:
        print(f"Waiting for another process that is building environment {key}.", file=sys.stderr, flush=True)

    try:
        os.makedirs(folder, exist_ok=True)
        maintenance.remove_remains(folder)
        with maintenance.locked(folder, key, say_so):
            try:
                if not os.path.exists(interpreter):
                    _build_and_publish(folder, key, specification)
            finally:
                maintenance.remove_partials(folder, key)
    except OSError as error:
        raise BuildFailed(
            f"Could not build an environment in {folder}: {error}. "
            "SHOAL_ENVIRONMENTS_DIR chooses another folder."
        ) from error
    return interpreter


def _build_and_publish(folder: str, key: str, specification: Mapping[str, Any]) -> None:
    prefix, partial = os.path.join(folder, key), maintenance.new_partial(folder, key)
    _check_inputs(specification)
    version = install(partial, specification)
    _check_inputs(specification)
    Path(partial, RECORD).write_text(json.dumps({"python": version, "specification": specification}))
    if os.path.lexists(prefix):  # the Python that it linked to is gone
        os.rename(prefix, maintenance.new_partial(folder, key))
    os.rename(partial, prefix)


def _check_inputs(specification: Mapping[str, Any]) -> None:
    """What is built from other inputs must not be kept under this key."""
    files, variables = specification["files"], specification["variables"]
    if changed := [path for path, found in inputs.file_hashes(files).items() if found != files[path]]:
        raise BuildFailed(
            f"Not as the driver saw it at the spawn: {', '.join(changed)}. "
            "Every host needs the same files at the same paths, unchanged until the build ends."
        )
    if differing := sorted({name for name, _ in variables.items() ^ inputs.variable_hashes().items()}):
        raise BuildFailed(
            f"Not the same in the build as in the driver: {', '.join(differing)}. "
            "Set uv's variables in the driver, before shoal.start()."
        )
