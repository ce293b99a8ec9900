"""The one error that a framework's wrong version gets."""

import importlib.metadata

from shoal import Error


def require(package: str, least: str, below: str) -> None:
    """A development build counts as its release."""
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found is None or not _is_within(found, least, below):
        there = "it is not installed" if found is None else f"this is {found}"
        raise Error(f"Shoal's adapter needs {package} from {least} and below {below}, but {there}.")


def _is_within(found: str, least: str, below: str) -> bool:
    from packaging.version import InvalidVersion, Version  # which each framework brings along

    try:
        release = Version(".".join(map(str, Version(found).release)))  # as tuples, 0.3 is less than 0.3.0
    except InvalidVersion:
        return False
    return Version(least) <= release < Version(below)
