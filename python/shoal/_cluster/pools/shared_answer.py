"""An answer that many workers get."""

from dataclasses import dataclass

from shoal import _core


@dataclass(eq=False)
class SharedAnswer:
    """It is serialised once, so a large one also reaches each host once."""

    value: object
    blob: _core.Blob | None = None
