"""RLlib's files of whole episodes: parquet, where each cell is an episode's state in msgpack.

RLlib reads them with msgpack-numpy, which unpickles the infos. This decodes arrays of numbers and no others.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes._tables import plain
from shoal.recipes.offline._data.cells import as_array
from shoal.recipes.offline._data.names import Naming
from shoal.recipes.offline._data.table import Table, by_role, join_episodes, reading
from shoal.recipes.offline._spaces import Array

_COLUMN = "item"
_FORM = "an episode of RLlib's"
_BUFFERS = "observations", "actions", "rewards"


def are_in(file: Path, naming: Naming) -> bool:
    """Whether it has RLlib's column of bytes, and no rewards beside it."""
    import pyarrow.parquet

    with reading(file, "parquet"):
        types = {field.name: field.type for field in pyarrow.parquet.read_schema(file)}
    kind = getattr(types.get(_COLUMN), "storage_type", types.get(_COLUMN))
    is_bytes = kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())
    return is_bytes and set(map(plain, types)).isdisjoint(naming.header_names())


def read(source: Path, files: Sequence[Path], naming: Naming) -> Table:
    """A row may be a piece of an episode. Its id and its steps then join it to the others."""
    require_extra("offline", "msgpack")
    if others := [file for file in files if not are_in(file, naming)]:
        raise BadInput(f"{others[0]} does not hold RLlib's episodes, as {files[0]} does")
    pieces: list[dict[str, Array]] = []
    layout, places, seen = None, [], set()
    for place, cell in _cells(files):
        with reading(place, _FORM):
            named = _columns(place, cell)
            if not named["t"].size:
                continue
            layout = layout or naming.layout(source, named)
            piece = join_episodes([by_role(layout, partial(_numbers, named))])
            _check_shapes(piece, pieces[0] if pieces else piece)
            if (identity := _identity(named, piece)) not in seen:
                seen.add(identity)
                pieces.append(piece)
                places.append(place)
    if layout is None:
        raise BadInput(f"{source} has no rows")
    starts = np.cumsum([0, *(len(piece["rewards"]) for piece in pieces)])

    def locate(row: int) -> str:
        number = int(np.searchsorted(starts, row, "right")) - 1
        return f"{places[number]}, step {row - starts[number]}"

    columns = {role: np.concatenate([piece[role] for piece in pieces]) for role in pieces[0]}
    return Table(str(source), columns, locate, layout)


def _cells(files: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    """Copies are not decoded: without `output_max_rows_per_file`, every file repeats all before it."""
    import pyarrow.parquet

    seen = set()
    for file in files:
        with reading(file, "parquet"), pyarrow.parquet.ParquetFile(file) as opened:
            column = opened.read([_COLUMN])[_COLUMN]
        # Ray's own column type would unpickle its cells. Its storage is only their bytes.
        cells = (cell for chunk in column.chunks for cell in getattr(chunk, "storage", chunk).to_pylist())
        for row, cell in enumerate(cells):
            if cell is None:
                raise BadInput(f"{file}, row {row}: {_COLUMN!r} has a missing value")
            if (digest := hashlib.sha256(cell).digest()) not in seen:
                seen.add(digest)
                yield f"{file}, row {row}", cell


def _columns(place: str, cell: bytes) -> dict[str, Any]:
    """Under the names that RLlib gives them in its files of transitions."""
    import msgpack

    if cell.startswith((b"\x80\x04", b"\x80\x05")):
        raise BadInput(
            f"{place} is pickled, so reading it could run code. "
            "Save it as RLlib now does: msgpack.packb(episode.get_state(), default=msgpack_numpy.encode)"
        )
    state = msgpack.unpackb(cell, object_hook=_decode, strict_map_key=False)
    if isinstance(state, dict) and "agent_episodes" in state:
        raise BadInput(f"{place} is an episode of several agents. Save each agent's episode in a row")
    needed = (*_BUFFERS, "id_", "t_started", "t", "is_terminated", "is_truncated")
    if absent := [key for key in needed if not isinstance(state, dict) or key not in state]:
        raise ValueError(f"it has no {absent[0]!r}")
    if state["t"] <= state["t_started"]:
        _check_empty(state)
    return {
        **(state.get("extra_model_outputs") or {}),
        **{name: state[name] for name in _BUFFERS},
        "terminateds": np.asarray(state["is_terminated"]),
        "truncateds": np.asarray(state["is_truncated"]),
        "eps_id": np.asarray(str(state["id_"])),
        "t": np.arange(state["t_started"], state["t"]),
    }


def _check_empty(state: dict[str, Any]) -> None:
    """A piece that was cut off just before it was written has only a lookback, of the steps before it."""
    rewards, first = state["rewards"], state["t_started"]
    if (count := len(rewards["data"])) > rewards["lookback"]:
        own = count - rewards["lookback"]
        raise ValueError(f"it has {own} rewards, but no steps from t_started={first} to t={state['t']}")
    if count and not first:
        raise ValueError(f"all its {count} steps are lookback. Make the episode with len_lookback_buffer=0")


def _identity(named: dict[str, Any], piece: dict[str, Array]) -> bytes:
    """Of its id, steps and data. A repeat may have other timestamps or infos, or lists for arrays."""
    digest = hashlib.sha256(named["eps_id"].tobytes() + named["t"].tobytes())
    with np.errstate(over="ignore"):  # which is refused later, with its place
        for values in piece.values():
            if values.dtype.kind in "biuf":
                digest.update(values.astype(np.float32).tobytes())
    return digest.digest()


def _decode(packed: dict[Any, Any]) -> Any:
    """An array or a scalar of NumPy's. None for an array of objects."""
    if b"nd" not in packed:
        return packed
    if packed.get(b"kind"):
        return None
    return np.frombuffer(packed[b"data"], packed[b"type"]).reshape(packed.get(b"shape", ()))


def _numbers(columns: dict[str, Any], _role: str, name: str) -> Array:
    """Without the lookback, which repeats the end of the piece before."""
    if isinstance(buffer := columns[name], np.ndarray):
        return buffer
    data = buffer["data"]
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = {key: [step[key] for step in data] for key in data[0]}
    if (values := as_array(data)).dtype.kind not in "biuf":
        raise ValueError(f"its {name} are not all numbers")
    return values[buffer["lookback"] :]


def _check_shapes(piece: dict[str, Array], first: dict[str, Array]) -> None:
    if "next_observations" not in piece:
        raise ValueError("it lacks its last observation")
    for role, values in piece.items():
        if (shape := values.shape[1:]) != (usual := first[role].shape[1:]):
            raise ValueError(f"its {role} have the shape {shape}, and earlier ones {usual}")
