"""The one error that a framework's wrong version gets."""

import importlib.metadata
import re

from shoal import Error


def require(package: str, least: str, below: str) -> None:
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or not _numbers(least) <= _numbers(found) < _numbers(below):
        there = "it is not installed" if found is None else f"this is {found}"
        raise Error(f"Shoal's adapter needs {package} from {least} and below {below}, but {there}.")


def _numbers(version: str) -> list[int]:
    """A development build counts as its release."""
    release = re.match(r"[\d.]*", version)
    return [*map(int, re.findall(r"\d+", release[0] if release else "")), 0, 0, 0][:3]
