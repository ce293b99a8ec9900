"""A recipe's settings are one dataclass, from which its flags and its config file's keys follow."""

import difflib
import json
import math
import typing
from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from shoal.recipes import BadInput

T = TypeVar("T")

OPTIONS_FILE = "options.json"
_UNSET: Any = object()


@dataclass(frozen=True)
class About:
    text: str
    default: object
    with_data: object  # the default where there is a `data` file
    metavar: str | None
    least: float | None
    above: float | None
    most: float | None
    free: bool  # whether a resumed run may change it
    formerly: object  # what a run that is older than the option goes on with, if not None
    is_code: bool  # whether it may be FILE.py:NAME, which is run
    varies: bool  # whether the default depends on other options


def option(
    default: object,
    text: str,
    *,
    with_data: object = _UNSET,
    metavar: str | None = None,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    free: bool = False,
    formerly: object = None,
    is_code: bool = False,
    varies: bool = False,
) -> Any:
    """A field of type bool, int, float, str, Path, dict or a Literal of strings, or of one of those or None.

    With `| Sequence[...]` in its type, it takes one value or several. One that `varies` has its default
    from `Settings._default`, and says so in its text.
    """
    with_data = default if with_data is _UNSET else with_data
    details = About(text, default, with_data, metavar, least, above, most, free, formerly, is_code, varies)
    # Left out at a resume, a setting that may change must stay as it was.
    is_constant = with_data == default and not (varies or free) and formerly is None
    return field(default=default if is_constant else _UNSET, metadata={"about": details})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of each recipe's `Options`, with what they all have."""

    out: Path | None = option(
        None, "new or empty folder for results (default: outputs/RECIPE-N)", metavar="DIR", free=True
    )
    resume: bool = option(False, "go on from the checkpoint in --out, if there is one", free=True)
    resume_step: int | None = option(
        None, "resume from this step's checkpoint (default: the latest)", least=1, free=True
    )

    def __post_init__(self) -> None:
        for setting in fields(Settings):  # they say where the others' defaults are
            if getattr(self, setting.name) is _UNSET:
                object.__setattr__(self, setting.name, about(setting).default)
        saved = self._saved()
        for setting in fields(self):
            value, details = getattr(self, setting.name), about(setting)
            if value is _UNSET:
                is_former = saved and details.formerly is not None
                value = details.formerly if is_former else self._default(setting)
                if not details.is_code:  # a folder must not choose what is run
                    value = saved.get(setting.name, value)
            try:
                object.__setattr__(self, setting.name, checked(setting, value))
            except BadInput as error:
                raise BadInput(f"{flag(setting.name)} {error}") from None
        if self.resume_step:
            object.__setattr__(self, "resume", True)
        if self.resume and self.out is None:
            raise BadInput("--resume needs --out, the folder of the run to go on with")

    def recorded(self) -> dict[str, Any]:
        """The values as JSON holds them, less those that are about one start."""
        of_this_start = {setting.name for setting in fields(Settings)}
        values = {name: value for name, value in vars(self).items() if name not in of_this_start}
        return dict(json.loads(json.dumps(values, default=str)))

    def _default(self, setting: Field[Any]) -> object:
        """It may depend on the fields before it."""
        return (
            about(setting).with_data
            if getattr(self, "data", None) not in (None, _UNSET)
            else about(setting).default
        )

    def _saved(self) -> dict[str, Any]:
        """The options of the run to resume, whose defaults may have been others."""
        if not (self.out and (self.resume or self.resume_step)):
            return {}
        try:
            return dict(json.loads(Path(self.out, OPTIONS_FILE).expanduser().read_bytes()))
        except (OSError, ValueError, TypeError):  # it is new, or `Output` will say what is wrong
            return {}


def about(setting: Field[Any]) -> About:
    return typing.cast(About, setting.metadata["about"])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind(setting: Field[Any]) -> type:
    """The type of its values, other than None."""
    first = _alternatives(setting)[0]
    return str if choices(setting) else typing.cast(type, typing.get_origin(first) or first)


def choices(setting: Field[Any]) -> tuple[str, ...]:
    first = _alternatives(setting)[0]
    return typing.get_args(first) if typing.get_origin(first) is Literal else ()


def takes_several(setting: Field[Any]) -> bool:
    return any(typing.get_origin(one) is Sequence for one in _alternatives(setting))


def several(value: T | Sequence[T] | None) -> list[T]:
    """The values of an option that `takes_several`."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [typing.cast(T, value)]


def checked(setting: Field[Any], value: Any) -> object:
    """The value as the field holds it. The message of a `BadInput` lacks its subject."""
    if value is None and type(None) in _alternatives(setting):
        return None
    if takes_several(setting) and isinstance(value, list | tuple) and value:
        values = tuple(_checked_one(setting, one) for one in value)
        return values if len(values) > 1 else values[0]
    return _checked_one(setting, value)


def _checked_one(setting: Field[Any], value: Any) -> object:
    if allowed := choices(setting):
        if value not in allowed:
            raise BadInput(f"must be one of {', '.join(allowed)}, not {value!r}")
        return value
    wanted = kind(setting)
    if wanted in (int, float):
        return _number(value, wanted, about(setting))
    if wanted is bool:
        if not isinstance(value, bool):
            raise BadInput(f"must be true or false, not {value!r}")
        return value
    if wanted is dict:
        return _table(value)
    if not isinstance(value, str | Path) or value == "":
        raise BadInput(f"must be a name or a path, not {value!r}")
    return Path(value).expanduser() if wanted is Path else str(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f". Did you mean {close[0]!r}?" if close else ""


def _alternatives(setting: Field[Any]) -> tuple[Any, ...]:
    is_union = typing.get_origin(setting.type) not in (None, Literal)
    return typing.get_args(setting.type) if is_union else (setting.type,)


def _table(value: Any) -> object:
    try:
        table = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        table = None
    if not isinstance(table, dict):
        raise BadInput(f"""must be a JSON object, such as '{{"name": false}}', not {value!r}""")
    return table or None


def _number(value: Any, wanted: type, bounds: About) -> object:
    fits = type(value) is not bool and issubclass(type(value), (int, wanted)) and -math.inf < value < math.inf
    needs = ["a whole number" if wanted is int else "a finite number"]
    if bounds.least is not None:
        fits = fits and value >= bounds.least
        needs.append(f"{bounds.least} or more")
    if bounds.above is not None:
        fits = fits and value > bounds.above
        needs.append(f"above {bounds.above}")
    if bounds.most is not None:
        fits = fits and value <= bounds.most
        needs.append(f"at most {bounds.most}")
    if not fits:
        raise BadInput(f"must be {', '.join(needs)}, not {value!r}")
    return wanted(value)
