"""The tables and columns of pandas, Arrow and polars. None of these libraries is imported here."""

from __future__ import annotations

import abc
import contextlib
import itertools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal._core import Runs

_MOST_SLICES = 64  # past this, a position for each row is faster


class Library(abc.ABC):
    @abc.abstractmethod
    def row_type(self, value: Any) -> str:
        """Values can be joined if this is the same."""

    @abc.abstractmethod
    def column_names(self, value: Any) -> list[Any]:
        """Empty unless it is a table."""

    @abc.abstractmethod
    def gather(self, pieces: list[Any], runs: Runs) -> Any:
        """These rows, in memory that holds no others, since a pickle would carry those too."""


class _Pandas(Library):
    def row_type(self, value: Any) -> str:
        if value.ndim == 2:
            kinds = {name: str(dtype) for name, dtype in zip(value.columns, value.dtypes, strict=True)}
        else:
            kinds = value.dtype
        # What pandas itself keeps beside the rows. A join could keep only one group's.
        state = {name: getattr(value, name, None) for name in ("attrs", *getattr(value, "_metadata", ()))}
        given = {name.lstrip("_"): item for name, item in state.items() if str(item) not in ("None", "{}")}
        is_index = isinstance(value, sys.modules["pandas"].Index)
        return f"a pandas {'Index' if is_index else type(value).__name__} of {kinds}" + (
            f" with {given}" if given else ""
        )

    def column_names(self, value: Any) -> list[Any]:
        return list(value.columns) if value.ndim == 2 else []

    def gather(self, pieces: list[Any], runs: Runs) -> Any:
        pandas = sys.modules["pandas"]
        pieces, starts, counts = _spans(pieces, runs)
        numpy = sys.modules["numpy"]
        shifts = numpy.array(starts) - (numpy.cumsum(counts) - counts)
        rows = self._concatenated(pandas, pieces).take(numpy.arange(sum(counts)) + shifts.repeat(counts))
        if isinstance(rows, pandas.MultiIndex):
            return rows.remove_unused_levels()
        if isinstance(getattr(rows, "index", None), pandas.MultiIndex):
            rows.index = rows.index.remove_unused_levels()
        return rows

    def has_default_labels(self, value: Any) -> bool:
        index, default = getattr(value, "index", None), sys.modules["pandas"].RangeIndex
        return isinstance(index, default) and index.name is None and index.equals(default(len(index)))

    def change_objects(self, value: Any, change: Callable[[Any], None]) -> None:
        """Calls `change` with each column of Python objects, as an array to change in place."""
        pandas = sys.modules["pandas"]
        if isinstance(value, pandas.Series) and value.dtype == "object":
            change(cells := value.to_numpy(copy=True))
            value.array[:] = cells
        for place, dtype in enumerate(value.dtypes if value.ndim == 2 else ()):
            if dtype == "object":
                change(cells := value.iloc[:, place].to_numpy(copy=True))
                value.isetitem(place, pandas.Series(cells, value.index, dtype))

    def _concatenated(self, pandas: Any, pieces: list[Any]) -> Any:
        first, *others = pieces
        if not others:
            return first
        if isinstance(first, pandas.Index):
            return first.append(others)
        if isinstance(first, pandas.Series | pandas.DataFrame):
            return pandas.concat(pieces).__finalize__(first)
        return pandas.concat([pandas.Series(piece, dtype=piece.dtype, copy=False) for piece in pieces]).array


class _Arrow(Library):
    def row_type(self, value: Any) -> str:
        if hasattr(value, "schema"):
            return f"an Arrow {type(value).__name__} of { {f.name: str(f.type) for f in value.schema} }"
        return f"an Arrow {'ChunkedArray' if hasattr(value, 'chunks') else 'Array'} of {value.type}"

    def column_names(self, value: Any) -> list[Any]:
        return value.schema.names if hasattr(value, "schema") else []

    def gather(self, pieces: list[Any], runs: Runs) -> Any:
        arrow, first = sys.modules["pyarrow"], pieces[0]
        if hasattr(first, "schema"):
            by_column = zip(*(piece.columns for piece in pieces), strict=True)
            columns = [self.gather(list(parts), runs) for parts in by_column]
            return type(first).from_arrays(columns, schema=first.schema)
        pieces, starts, counts = _spans(pieces, runs)
        chunks = [chunk for piece in pieces for chunk in getattr(piece, "chunks", [piece])]
        parts = self._parts(arrow, arrow.chunked_array(chunks, first.type), starts, counts)
        if not hasattr(first, "chunks"):
            return self._copied(arrow, parts or [first.slice(0, 0)])
        try:
            return arrow.chunked_array([self._copied(arrow, parts)] if parts else [], first.type)
        except arrow.ArrowInvalid:  # one array's offsets reach 2 GiB
            return arrow.chunked_array([self._copied(arrow, [part]) for part in parts], first.type)

    def _parts(self, arrow: Any, column: Any, starts: list[int], counts: list[int]) -> list[Any]:
        if len(starts) > _MOST_SLICES:
            with contextlib.suppress(arrow.ArrowException):  # take() lacks some types, and has that limit too
                return list(column.take(_positions(starts, counts)).chunks)
        slices = (column.slice(start, count) for start, count in zip(starts, counts, strict=True))
        return [chunk for part in slices for chunk in part.chunks]

    def _copied(self, arrow: Any, parts: list[Any]) -> Any:
        rows = arrow.concat_arrays(parts)
        if "string_view" in (kind := str(rows.type)) or "binary_view" in kind:  # these keep their buffers
            return arrow.array(rows.to_pylist(), rows.type)
        return rows


class _Polars(Library):
    def row_type(self, value: Any) -> str:
        if hasattr(value, "schema"):
            return f"a polars DataFrame of {dict(value.schema)}"
        return f"a polars Series {value.name!r} of {value.dtype}"

    def column_names(self, value: Any) -> list[Any]:
        return value.columns if hasattr(value, "schema") else []

    def gather(self, pieces: list[Any], runs: Runs) -> Any:
        polars = sys.modules["polars"]
        if not hasattr(pieces[0], "schema"):
            return self.gather([piece.to_frame() for piece in pieces], runs).to_series()
        pieces, starts, counts = _spans(pieces, runs)
        rows = polars.concat(pieces)
        if starts == list(itertools.accumulate(counts[:-1], initial=starts[0])):
            rows = rows.slice(starts[0], sum(counts))
        else:
            rows = rows[_positions(starts, counts)]
        if not any(dtype.is_nested() for dtype in rows.dtypes):
            return rows
        # Strings inside lists keep all their buffers, unless they are written without views.
        written = rows.write_ipc_stream(None, compat_level=polars.CompatLevel.oldest())
        return polars.read_ipc_stream(written.getvalue())


PANDAS = _Pandas()
_ARROW, _POLARS = _Arrow(), _Polars()
_LIBRARIES: dict[str, dict[str, Library]] = {  # by a class's name, and then its package
    "Series": {"pandas": PANDAS, "polars": _POLARS},
    "DataFrame": {"pandas": PANDAS, "polars": _POLARS},
    **{name: {"pandas": PANDAS} for name in ("Index", "ExtensionArray")},
    **{name: {"pyarrow": _ARROW} for name in ("Array", "ChunkedArray", "RecordBatch", "Table")},
}


def library_of(value: object) -> Library | None:
    for base in type(value).__mro__:
        if (homes := _LIBRARIES.get(base.__name__)) and (library := homes.get(_package_of(base))):
            return library
    return None


def is_instance(value: object, package: str, name: str) -> bool:
    """For a class of a package that may not be loaded."""
    return any(base.__name__ == name and _package_of(base) == package for base in type(value).__mro__)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _spans(pieces: list[Any], runs: Runs) -> tuple[list[Any], list[int], list[int]]:
    """The pieces that the runs use, and the starts and lengths of the rows once those are concatenated."""
    used = sorted({piece for piece, _, _ in runs}) or [0]
    offsets = dict(zip(used, itertools.accumulate((len(pieces[i]) for i in used), initial=0), strict=False))
    starts = [offsets[piece] + start for piece, start, _ in runs]
    return [pieces[piece] for piece in used], starts or [0], [count for _, _, count in runs] or [0]


def _positions(starts: list[int], counts: list[int]) -> list[int]:
    return [row for start, count in zip(starts, counts, strict=True) for row in range(start, start + count)]
