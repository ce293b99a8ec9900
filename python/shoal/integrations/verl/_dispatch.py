"""In place of verl's dispatch by layout, which puts each piece in Ray's object store."""

from collections import Counter
from typing import Any

from verl.protocol import BatchData


def dispatch_by_layout(
    layout: str, group: Any, /, *args: Any, dispatch_mp_src_only: bool = False, **kwargs: Any
) -> Any:
    if layout not in group._dispatch_info:
        group._dispatch_info[layout] = group._query_dispatch_info(layout)
    ranks = group._dispatch_info[layout]
    piece_of_rank = [getattr(rank, "dp_rank", rank) for rank in ranks]  # before verl 0.10, each is a number
    count = max(piece_of_rank) + 1
    if dispatch_mp_src_only:
        piece_of_rank = [rank.dp_rank if rank.is_mp_src else None for rank in ranks]
        sources = Counter(piece_of_rank)
        if wrong := [piece for piece in range(count) if sources[piece] != 1]:
            raise ValueError(
                f"layout '{layout}' needs one source for dp rank {wrong[0]}, and has {sources[wrong[0]]}"
            )

    def deal(value: Any) -> list[Any]:
        if not (batch := BatchData(value)).is_chunkable():
            raise TypeError(f"layout '{layout}' cuts every argument, and cannot cut a {type(value).__name__}")
        pieces = batch.chunk(count)
        return [None if index is None else pieces[index] for index in piece_of_rank]

    return [deal(value) for value in args], {key: deal(value) for key, value in kwargs.items()}
