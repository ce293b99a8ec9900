"""A model's weights under its checkpoint's names and shapes, which are what vLLM loads."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ..vllm import _checkpoint


def as_in_checkpoint(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    return _checkpoint.as_in_checkpoint(model, {name: one.data for name, one in parameters.items()})


def gathered(
    model: Any, parameters: dict[str, Any], gather: Callable[[list[Any]], AbstractContextManager[Any]]
) -> Iterator[tuple[str, Any]]:
    """The same for sharded ones. A block's projections go together, as a checkpoint may fuse them."""
    for _, pairs in itertools.groupby(parameters.items(), lambda pair: pair[0].rsplit(".", 2)[0]):
        block = dict(pairs)
        with contextlib.ExitStack() as whole:
            for parameter in block.values():
                whole.enter_context(gather([parameter]))
            yield from as_in_checkpoint(model, block).items()
