"""A model's weights under its checkpoint's names and shapes, which are what vLLM loads."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from transformers.core_model_loading import revert_weight_conversion


def as_in_checkpoint(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """transformers renames, fuses or splits the tensors of some models as it loads them."""
    return dict(revert_weight_conversion(model, {name: one.data for name, one in parameters.items()}))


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
