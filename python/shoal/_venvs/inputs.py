"""The files and variables that decide what uv builds, and their hashes."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_PROJECT_FILES = ("pyproject.toml", "uv.lock", ".python-version", "uv.toml")
_ARCHIVE = re.compile(r"(?P<path>.+\.(?:whl|tar\.gz|zip))(?P<rest>(?:\[.*\])?\s*(?:;.*)?)")
_NAMED = re.compile(r"(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?\s*@\s*)?(?P<place>.*)")

_VARIABLES = (
    "UV_DEFAULT_INDEX",
    "UV_EXCLUDE_NEWER",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_FORK_STRATEGY",
    "UV_INDEX",
    "UV_INDEX_STRATEGY",
    "UV_INDEX_URL",
    "UV_NO_BINARY",
    "UV_NO_BINARY_PACKAGE",
    "UV_NO_BUILD",
    "UV_NO_BUILD_ISOLATION",
    "UV_NO_BUILD_PACKAGE",
    "UV_NO_CONFIG",
    "UV_NO_SOURCES",
    "UV_NO_SOURCES_PACKAGE",
    "UV_PRERELEASE",
    "UV_RESOLUTION",
    "UV_TORCH_BACKEND",
)
_FILE_VARIABLES = ("UV_BUILD_CONSTRAINT", "UV_CONFIG_FILE", "UV_CONSTRAINT", "UV_EXCLUDE", "UV_OVERRIDE")


def anchored(package: str) -> tuple[str, str | None]:
    """The requirement in a form that means the same in any working folder, and the file it names, if any."""
    named = _NAMED.fullmatch(package)
    assert named
    place = named["place"]
    if place.startswith("file://"):
        place = unquote(place.removeprefix("file://").partition("#")[0])
    elif "://" in place:
        return package, None
    archive = _ARCHIVE.fullmatch(place)
    if not archive:
        if place.startswith((".", "/", "~")):
            raise ValueError(
                f"The package {package!r} is a local path, but not a wheel or a source archive. "
                "Give a folder as project=, or build a wheel from it."
            )
        return package, None
    path = os.path.abspath(os.path.expanduser(archive["path"]))
    if not os.path.isfile(path):
        raise ValueError(f"The package {package!r} names a file that does not exist: {path}")
    place = Path(path).as_uri() if named["name"] else path
    return f"{named['name'] or ''}{place}{archive['rest'].replace(';', ' ;', 1)}", path


def project_files(project: str) -> list[str]:
    """Those that could matter, whether they exist or not."""
    root, members = workspace_of(project)
    return [
        *(os.path.join(folder, name) for folder in (project, root) for name in _PROJECT_FILES),
        *(os.path.join(member, "pyproject.toml") for member in members),
    ]


def workspace_of(project: str) -> tuple[str, list[str]]:
    """The folder where uv keeps this project's lock, and the members that share it."""
    for root in (Path(project), *Path(project).parents):
        workspace = pyproject_of(str(root)).get("tool", {}).get("uv", {}).get("workspace", {})
        members, excluded = (
            {os.path.normpath(found) for pattern in workspace.get(key, ()) for found in root.glob(pattern)}
            for key in ("members", "exclude")
        )
        if project in members - excluded or (workspace and str(root) == project):
            return str(root), sorted(members - excluded)
    return project, []


def pyproject_of(folder: str) -> dict[str, Any]:
    """Empty if it can't be read: uv says best what is wrong with it."""
    import tomllib  # only projects pay for it

    try:
        return tomllib.loads(Path(folder, "pyproject.toml").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return {}


def file_hashes(paths: Iterable[str]) -> dict[str, str | None]:
    return {path: _hash_of_file(path) for path in paths}


def variable_hashes() -> dict[str, str]:
    """Hashes, since an index's address may hold credentials."""
    values = {name: os.environb.get(name.encode()) for name in (*_VARIABLES, *_FILE_VARIABLES)}
    return {name: hashlib.sha256(value).hexdigest() for name, value in values.items() if value}


def settings_hashes() -> list[str]:
    """Of uv's own settings. Without their paths, so that an image's builder and user may differ in home."""
    user = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    paths = [os.path.join(folder, "uv", "uv.toml") for folder in (user, *system, "/etc")]
    for name in _FILE_VARIABLES:
        value = os.environ.get(name, "")
        paths += [value] if os.path.isfile(value) else value.split()
    return list(filter(None, map(_hash_of_file, paths)))


def _hash_of_file(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
