"""The containers of a batch: how each is opened, and made again around other children."""

import contextlib
import os
import sys
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from ..arrays import CURRENT_GPU, as_leaf, is_ndarray, is_strided, is_tensor
from ..unpickling import Whole
from .attributes import attributes_of, is_same, set_attributes
from .columns import SCALARS, is_column
from .frames import is_instance
from .hooks import hooks_for

T_co = TypeVar("T_co", covariant=True)

Children = dict[Any, Any]

# Keys of children that have no name of the user's.
UNPACKED = "<unpacked>"
ROW_COUNT = "<batch size>"
ENCODINGS = "<encodings>"

DEEPEST = 64
TOO_DEEP = f"its dicts, tuples and dataclasses are nested over {DEEPEST} deep, or one holds itself"


class Branch(NamedTuple):
    make: Callable[[Children], Any]
    children: Children
    attributes: dict[str, Any] | None = None  # of a subclass, beside its children


class Opaque(NamedTuple):
    """A value that is not a column, whatever its type."""

    value: Any


# None marks the place of the next column.
Skeleton = Branch | Opaque | None


class PerRank(tuple[T_co, ...]):
    """What a value that is not a column becomes in a joined result: one entry for each answering rank.

    A rank whose result lacks the value has None.
    """

    __module__ = "shoal"
    __slots__ = ()

    def __repr__(self) -> str:
        return f"PerRank({list(self)!r})"


def fill(skeleton: Skeleton, columns: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(columns)
    if isinstance(skeleton, Opaque):
        return skeleton.value
    return skeleton.make({key: fill(child, columns) for key, child in skeleton.children.items()})


def name_inside(name: str, key: object) -> str:
    if key == UNPACKED:
        return name
    return f"{name}.{key}" if name else str(key)


def walk(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any, Branch | None]]:
    """The value and all that it holds, by their dotted names. Mappings that cannot be cut are opened too."""
    yield name, value, (branch := open_branch(value))
    children = branch.children if branch else value if isinstance(value, Mapping) else {}
    if children and depth == DEEPEST:
        raise ValueError(f"the batch cannot be read at '{name:.40}...': {TOO_DEEP}")
    for key, child in children.items():
        yield from walk(child, name_inside(name, key), depth + 1)


def open_branch(value: Any) -> Branch | None:
    kind = type(value)
    if kind is dict:
        return Branch(dict, value)
    if hooks := hooks_for(kind):
        unpack, pack = hooks
        return Branch(partial(_make_registered, pack), {UNPACKED: unpack(value)})
    if kind is list or isinstance(value, SCALARS):
        return None
    if is_ndarray(value):
        return None if kind.__module__.startswith("numpy") else _open_array(value)
    if is_tensor(value):
        return _open_tensor(value) if vars(value) and is_strided(value) else None
    if isinstance(value, tuple):
        return _open_tuple(value)
    if isinstance(value, dict | UserDict):
        return _open_mapping(value)
    if isinstance(value, list):
        attributes = attributes_of(value)
        return Branch(partial(_make_list, kind, bool(attributes)), {UNPACKED: list(value)}, attributes)
    if is_instance(value, "datasets", "Dataset"):
        make = partial(_make_dataset, kind, value.info, value.split, value.format)
        rows = value.with_format("arrow")[:]  # once it is shuffled, with a chunk for each row
        return Branch(make, {UNPACKED: rows.combine_chunks()})
    if is_instance(value, "datasets", "Column"):  # it is a view of its whole Dataset, so it arrives as values
        return Branch(itemgetter(UNPACKED), {UNPACKED: value[:]})
    if tensordict := sys.modules.get("tensordict"):
        if isinstance(value, tensordict.NonTensorData):
            return None
        if isinstance(value, tensordict.NonTensorStack):
            return Branch(partial(_make_stack, tuple(value.batch_size[1:])), {UNPACKED: value.tolist()})
        if isinstance(value, tensordict.TensorDictBase):
            return _open_tensordict(tensordict, value)
        if tensordict.is_tensorclass(kind):
            return Branch(
                partial(_make_registered, kind.from_tensordict),
                {UNPACKED: value.to_tensordict(retain_none=False)},
            )
    if hasattr(kind, "__dataclass_fields__") and not isinstance(value, Enum):
        import dataclasses

        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        fields = {name: getattr(value, name) for name in names}
        return Branch(partial(_make_dataclass, kind), fields | attributes_of(value))
    return None


def own_attributes(branch: Branch) -> dict[str, Any]:
    """Those that making it again would not bring back. The others are defaults, or follow from the rows."""
    if not branch.attributes:
        return {}
    remade = attributes_of(branch.make(branch.children))
    return {
        name: value
        for name, value in branch.attributes.items()
        if name not in remade or not is_same(value, remade[name])
    }


def keeping(attributes: dict[str, Any], make: Callable[[Children], Any]) -> Callable[[Children], Any]:
    return partial(_make_with_attributes, attributes, make) if attributes else make


def _make_with_attributes(
    attributes: dict[str, Any], make: Callable[[Children], Any], children: Children
) -> Any:
    return set_attributes(make(children), attributes)


def _make_registered(pack: Callable[[Any], Any], children: Children) -> Any:
    return pack(children[UNPACKED])


def _open_tuple(value: Any) -> Branch | None:
    kind = type(value)
    if hasattr(kind, "_fields") and kind is not Opaque:
        fields = dict(zip(kind._fields, value, strict=True))
        return Branch(partial(_make_named_tuple, kind), fields, getattr(value, "__dict__", None))
    if kind is tuple or hasattr(kind, "n_fields"):  # such as what torch.topk() returns
        return Branch(partial(_make_tuple, kind), dict(enumerate(value)))
    return None


def _make_named_tuple(kind: Any, children: Children) -> Any:
    return kind._make(children.values())


def _make_tuple(kind: Any, children: Children) -> Any:
    return kind(children.values())


def _open_mapping(value: Any) -> Branch:
    kind, attributes = type(value), attributes_of(value)
    items = dict(attributes.pop("data") if isinstance(value, UserDict) else value)
    if is_instance(value, "transformers", "BatchEncoding"):
        # There is one for each row, unless rows have been added or dropped since.
        encodings = attributes.pop("_encodings", None)
        if encodings and all(len(item) == len(encodings) for item in filter(is_column, items.values())):
            items[ENCODINGS] = encodings
        return Branch(partial(_make_encoded, kind), items, attributes)
    options = (value.default_factory,) if isinstance(value, defaultdict) else ()
    return Branch(partial(_make_mapping, kind, options), items, attributes)


def _make_mapping(kind: Any, options: tuple[Any, ...], children: Children) -> Any:
    with contextlib.suppress(TypeError, ValueError, AttributeError, LookupError):
        mapping = kind(*options, dict(children))
        items = mapping.data if isinstance(mapping, UserDict) else mapping
        if dict.keys(items) >= children.keys():
            # The constructor has had its say on these already.
            changed = {k: item for k, item in children.items() if not is_same(item, dict.get(items, k))}
            dict.update(items, changed)
            return mapping
    raise _cannot_make(kind, "a dict of its items")


def _make_encoded(kind: Any, children: Children) -> Any:
    items = {key: child for key, child in children.items() if key != ENCODINGS}
    return kind(items, encoding=children.get(ENCODINGS))


def _make_list(kind: Any, has_attributes: bool, children: Children) -> Any:
    rows = children[UNPACKED]
    with contextlib.suppress(TypeError, ValueError, AttributeError, LookupError):
        made = kind(rows) if has_attributes else list.__new__(kind)
        if not has_attributes or len(made) == len(rows):
            list.__setitem__(made, slice(None), rows)  # as for a mapping
            return made
    raise _cannot_make(kind, "a list of its rows")


def _cannot_make(kind: type, parts: str) -> TypeError:
    return TypeError(f"a {kind.__name__} cannot be made from {parts}; see shoal.register_batch()")


def _open_array(value: Any) -> Branch | None:
    numpy = sys.modules["numpy"]
    bare = value.view(numpy.ma.MaskedArray if isinstance(value, numpy.ma.MaskedArray) else numpy.ndarray)
    stock = attributes_of(bare)
    attributes = {name: item for name, item in attributes_of(value).items() if name not in stock}
    if not attributes or not value.ndim:
        return None
    return Branch(partial(_make_array, type(value)), {UNPACKED: bare}, attributes)


def _make_array(kind: type, children: Children) -> Any:
    return children[UNPACKED].view(kind)


def _open_tensor(value: Any) -> Branch | None:
    if not value.ndim:
        return None
    bare = value.as_subclass(sys.modules["torch"].Tensor)
    return Branch(partial(_make_tensor, type(value)), {UNPACKED: bare}, vars(value))


def _make_tensor(kind: type, children: Children) -> Any:
    return as_leaf(children[UNPACKED].as_subclass(kind))


def _make_dataclass(kind: type, children: Children) -> Any:
    # As pickle does it: __post_init__ has had its say.
    return set_attributes(object.__new__(kind), children)


def _make_dataset(kind: Any, info: Any, split: Any, form: dict[str, Any], children: Children) -> Any:
    # Given no fingerprint, it would hash all its rows for one.
    dataset = kind(children[UNPACKED], info=info, split=split, fingerprint=os.urandom(8).hex())
    if form["type"] or form["columns"] != dataset.column_names:
        dataset.set_format(**form)
    return dataset


def _open_tensordict(tensordict: Any, value: Any) -> Branch:
    if len({frozenset(part.keys()) for part in getattr(value, "tensordicts", ())}) > 1:
        raise TypeError(
            "the parts of a lazy stack of TensorDicts differ in their keys, so some would be lost"
        )
    children: Children = {ROW_COUNT: [None] * len(value)} if value.batch_size else {}
    for key, child in value.items():
        if isinstance(child, tensordict.NonTensorStack):
            children[key] = child.tolist()
        elif isinstance(child, tensordict.NonTensorData):
            children[key] = Opaque(child.data)
        else:
            children[key] = child
    # These would pass for columns when it is made again.
    shared = [
        key
        for key, child in children.items()
        if isinstance(child, Opaque) and (is_column(child.value) or type(child.value) is Whole)
    ]
    # Its tensors arrive on the reader's GPU, whichever the sender had.
    device = CURRENT_GPU if value.device and value.device.type == "cuda" else value.device
    options = {"device": device} | ({"names": list(value.names)} if any(value.names) else {})
    return Branch(partial(_make_tensordict, tuple(value.batch_size[1:]), options, shared), children)


def _make_tensordict(
    inner_size: tuple[int, ...], options: dict[str, Any], shared: list[str], children: Children
) -> Any:
    import tensordict

    size = (len(children.pop(ROW_COUNT)), *inner_size) if ROW_COUNT in children else ()
    for key, child in children.items():
        if isinstance(child, list) and key not in shared:
            children[key] = _stack(tensordict, child, size)
        elif key in shared or not (is_tensor(child) or tensordict.is_tensor_collection(child)):
            children[key] = tensordict.NonTensorData(child, batch_size=size)
    return tensordict.TensorDict(children, batch_size=size, **options)


def _make_stack(inner_size: tuple[int, ...], children: Children) -> Any:
    import tensordict

    return _stack(tensordict, children[UNPACKED], (len(children[UNPACKED]), *inner_size))


def _stack(tensordict: Any, items: Any, size: tuple[int, ...]) -> Any:
    if not size:
        return tensordict.NonTensorData(items)
    if not items and len(size) > 1:  # an empty stack has one axis
        return tensordict.NonTensorData(None, batch_size=size)
    return tensordict.NonTensorStack(*(_stack(tensordict, item, size[1:]) for item in items))
