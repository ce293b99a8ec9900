"""Values that are not cut: those marked as whole, and those that are refused since they may be rows."""

from collections.abc import Collection, Iterable, Mapping, Sized
from enum import Enum
from typing import Any

from .. import arrays
from ..unpickling import Whole
from .columns import SCALARS, is_column
from .frames import is_instance
from .structure import Opaque, PerRank, name_inside, walk

MARKED = (Whole, Opaque, PerRank)

# A set has no order in which it could match the rows.
_NEVER_ROWS = (*SCALARS, *MARKED, bytearray, set, frozenset, Enum, type, Mapping)
# These have a length or can be iterated, but not over rows.
_SINGLE_VALUES = (
    ("pydantic", "BaseModel"),
    ("tensordict", "NonTensorData"),
    ("transformers", "PreTrainedTokenizerBase"),
)


def whole_names(batch: object, unmarked: Iterable[object] = ()) -> tuple[str, ...]:
    """Where it holds a mark, or a value that had one."""
    # Python has one None and one (), and a rank with no rows may return them.
    known = {id(value) for value in unmarked if value is not None and (type(value) is not tuple or value)}
    names = []
    for name, value, branch in walk(batch):
        attributes = (branch and branch.attributes) or {}
        places = {name: value} | {name_inside(name, key): item for key, item in attributes.items()}
        names += [place for place, item in places.items() if type(item) is Whole or id(item) in known]
    return tuple(names)


def may_be_rows(value: Any) -> bool:
    """For a value that is neither a column nor structure. Only its type counts."""
    if isinstance(value, _NEVER_ROWS):
        return False
    if not isinstance(value, Iterable | Sized):
        return is_instance(value, "polars", "LazyFrame")
    is_handle = type(value).__module__ == "shoal"
    is_single = any(is_instance(value, *kind) for kind in _SINGLE_VALUES) or getattr(value, "ndim", None) == 0
    return not is_handle and not is_single


def ambiguity(name: str, value: object) -> str:
    subject = f"'{name}'" if name else "it"
    if arrays.is_tensor(value):
        kind, column = "sparse tensor", "x.to_dense() or list(x)"
    else:
        kind, column = type(value).__name__, "dict(x)" if isinstance(value, Mapping) else "list(x)"
    return (
        f"{subject} is of type {kind}, which Shoal does not cut or join. "
        f"Use {column} if it holds rows, or shoal.whole(x) if it does not"
    )


def check_attributes(name: str, owner: object, attributes: Mapping[str, Any], whole: Collection[str]) -> None:
    """They go whole, so none may look like a column."""
    for key, value in attributes.items():
        if name_inside(name, key) in whole or isinstance(value, MARKED) or hasattr(value, "_fields"):
            continue
        if is_column(value) or may_be_rows(value):
            raise TypeError(
                f"the attribute '{name_inside(name, key)}' of a {type(owner).__name__} is of type "
                f"{type(value).__name__}, and attributes are not cut or joined. Make it a column if it holds "
                "rows, as shoal.register_batch() can, or use shoal.whole(x) if it does not"
            )
