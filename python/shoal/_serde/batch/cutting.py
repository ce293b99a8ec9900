"""The options of `rows`, which the caller applies to a batch, and each rank to a future's result."""

from __future__ import annotations

from typing import Any, NamedTuple

from shoal import _core

from .flat import FlatBatch


class Cut(NamedTuple):
    uneven: str = "allow"
    cost: str | list[float] | None = None
    together: int = 1

    @property
    def reorders(self) -> bool:
        """Whether results must be put back in order, and not just joined."""
        return self.uneven == "pad" or self.cost is not None

    def shares(self, flat: FlatBatch, groups: int) -> list[_core.Share]:
        cost = as_costs(flat.column(self.cost)) if isinstance(self.cost, str) else self.cost
        return _core.cut(flat.row_count(), groups, _core.Uneven[self.uneven], self.together, cost)


def as_costs(values: Any) -> list[float]:
    try:
        return [float(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            "cost must be one number for each row, or the name of a column of such numbers"
        ) from None
