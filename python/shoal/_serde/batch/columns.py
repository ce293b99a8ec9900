"""A column is a list, an array with an axis, or a table. Rows are copied only to their last place."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from typing import Any

from shoal import _core

from .. import arrays, cuda
from .frames import PANDAS, library_of

# Jagged tensors combine only if they share the very same offsets. By their values.
SharedOffsets = dict[tuple[int, ...], Any]

SCALARS = (str, int, float, type(None), bytes)


def is_column(value: Any) -> bool:
    if isinstance(value, list):
        return True
    if isinstance(value, SCALARS):
        return False
    if arrays.is_ndarray(value):
        return bool(value.ndim > 0)
    if arrays.is_tensor(value):
        return value.ndim > 0 and not is_sparse(value)
    return library_of(value) is not None


def is_sparse(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return (layout := tensor.layout) is not torch.strided and layout is not torch.jagged


def row_count(column: Any) -> int:
    count: int = len(column) if type(column) is list or not arrays.is_tensor(column) else column.size(0)
    return count


def row_type(column: Any) -> str:
    """Columns can be joined if this is the same."""
    if isinstance(column, list):
        return "a list"
    if arrays.is_ndarray(column):
        dtype = "strings" if column.dtype.kind in "US" else _name_of(column.dtype)
        return f"a NumPy array of {dtype} with rows of shape {column.shape[1:]}"
    if not arrays.is_tensor(column) and (library := library_of(column)):
        return library.row_type(column)
    if arrays.is_strided_nested(column):
        return f"a nested tensor of {column.dtype}"
    shape = ", ".join(str(size) if isinstance(size, int) else "jagged" for size in column.shape[1:])
    return f"a tensor of {column.dtype} with rows of shape ({shape})"


@functools.lru_cache(256)
def _name_of(dtype: Any) -> str:
    """NumPy takes longer over this than the rest of a join does."""
    return str(dtype)


class Column:
    """Rows of one or more pieces, told as runs and not yet copied."""

    def __init__(self, name: str, pieces: list[Any], runs: _core.Runs) -> None:
        """The first piece stands for the column's type when there are no rows."""
        self.name = name
        self.pieces = pieces
        self.runs = runs

    @classmethod
    def of(cls, name: str, value: Any) -> Column:
        rows = row_count(value)
        return cls(name, [value], [(0, 0, rows)] if rows else [])

    def __len__(self) -> int:
        return sum(count for _, _, count in self.runs)

    def select(self, wanted: _core.Runs) -> Column:
        return Column(self.name, self.pieces, _core.select(self.runs, wanted))

    def dense_spec(self) -> arrays.Spec | None:
        """What the rows make together, if the core can copy them."""
        first = self.pieces[0]
        if type(first) is list:
            return None
        if all(arrays.is_dense(piece) and piece.dtype == first.dtype for piece in self.pieces):
            return arrays.spec_of(first).with_rows(len(self))
        return None

    def gather(self, offsets: SharedOffsets) -> Any:
        """The rows as one value, which is a view if they lie together."""
        first = self.pieces[0]
        if isinstance(first, list):
            return self._gather_list()
        if arrays.is_jagged(first):
            return self._gather_jagged(offsets)
        if arrays.is_strided_nested(first):
            rows = Column(self.name, [list(piece.unbind()) for piece in self.pieces], self.runs)
            return arrays.nested_from(rows.gather(offsets), first.dtype)
        if len(self.runs) > 1 and (spec := self.dense_spec()):
            if cuda.is_on_gpu(first):
                return arrays.joined_rows(self.pieces, self.runs)
            pieces = [arrays.in_host_memory(piece) for piece in self.pieces]
            whole = arrays.empty_on_host(spec)
            _core.gather(arrays.locate(whole), ([arrays.locate(piece) for piece in pieces], self.runs))
            return arrays.placed(spec, whole)
        if library := library_of(first):
            return library.gather(self.pieces, self.runs)
        parts = [self.pieces[piece][start : start + count] for piece, start, count in self.runs]
        if len(parts) <= 1:
            return arrays.as_leaf(parts[0] if parts else first[:0])
        if arrays.is_tensor(first):
            return arrays.as_leaf(sys.modules["torch"].cat(parts))
        numpy = sys.modules["numpy"]
        if any(hasattr(part, "mask") for part in parts):
            fill_value = getattr(first, "fill_value", None)
            return numpy.ma.array(numpy.ma.concatenate(parts), fill_value=fill_value)
        return numpy.concatenate(parts).view(type(first))

    def _gather_list(self) -> list[Any]:
        parts: list[list[Any]] = [self.pieces[piece][start : start + n] for piece, start, n in self.runs]
        return parts[0] if len(parts) == 1 else list(itertools.chain.from_iterable(parts))

    def _gather_jagged(self, shared: SharedOffsets) -> Any:
        parts = [arrays.jagged_parts(piece) for piece in self.pieces]
        _, first_offsets, axis = parts[0]
        bounds = [offsets.tolist() for _, offsets, _ in parts]
        runs, ends = [], [0]
        for piece, start, count in self.runs:
            edges = bounds[piece][start : start + count + 1]
            runs.append((piece, edges[0], edges[-1] - edges[0]))
            shift = ends[-1] - edges[0]
            ends += [edge + shift for edge in edges[1:]]
        values = Column(self.name, [values.movedim(axis - 1, 0) for values, _, _ in parts], runs)
        offsets = shared.setdefault(tuple(ends), first_offsets.new_tensor(ends))
        return arrays.jagged_from(values.gather(shared).movedim(0, axis - 1), offsets, axis)


def unshare_padding(column: Any, padding: int) -> None:
    """Padding repeats real rows. Where rows are objects, changing one must not change the other."""
    if isinstance(column, list) or (arrays.is_ndarray(column) and column.dtype.hasobject):
        for row in range(-padding, 0):
            column[row] = copy.deepcopy(column[row])
    elif library_of(column) is PANDAS:
        PANDAS.change_objects(column, lambda cells: unshare_padding(cells, padding))
