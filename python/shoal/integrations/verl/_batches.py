"""A DataProto as a batch of `shoal.rows` and `Mesh.map`."""

from __future__ import annotations

from typing import Any

from verl.protocol import DataProto

import shoal


def register_data_proto() -> None:
    shoal.register_batch(DataProto, _unpack, _pack)


def _unpack(proto: Any) -> dict[str, Any]:
    return {**vars(proto), "meta_info": _marked(proto.meta_info), "__class__": type(proto)}


def _marked(meta: Any) -> Any:
    """verl gives each rank all of it, lists too. Dicts stay open, so that a result keeps their keys."""
    return {key: _marked(item) for key, item in meta.items()} if type(meta) is dict else shoal.whole(meta)


def _pack(parts: dict[str, Any]) -> Any:
    kind = parts.pop("__class__")
    proto = object.__new__(next(filter(None, kind)) if isinstance(kind, shoal.PerRank) else kind)
    vars(proto).update(parts)
    return proto
