"""What observations show about whether their rows follow each other. Too few rows show nothing."""

import numpy as np

from shoal.recipes.offline._spaces import Array

FEWEST_PAIRS = 100
_MOST_PAIRS = 5000
_FARTHEST = 32  # rows


def are_close(seen: Array, inner: Array) -> bool:
    """Whether some number is clearly closer to that in the next row than to those later in the episode."""
    rows, ends = _sample(np.flatnonzero(inner[:-1] & inner[1:])), np.flatnonzero(~inner)
    if len(rows) < FEWEST_PAIRS:
        return True
    room = np.minimum(ends[np.searchsorted(ends, rows)] - rows, _FARTHEST)
    near, far = _change(seen, rows, 1), _change(seen, rows, np.random.default_rng(0).integers(2, room + 1))
    gain = far - near
    is_clear = gain.mean(0) > np.maximum(far.mean(0) / 5, 4 * gain.std(0) / np.sqrt(len(rows)))
    return bool(is_clear.any() or not far.any())


def take_turns(seen: Array) -> bool:
    """Whether rows are unlike the next, and much more like those a fixed distance on."""
    rows = _sample(np.arange(len(seen) - _FARTHEST))
    spread = seen[rows].std(0) if len(rows) >= FEWEST_PAIRS else np.zeros(0)
    if not spread.any():
        return False
    changes = np.array([_change(seen, rows, ahead).mean(0) for ahead in range(1, _FARTHEST + 1)])
    steadiest = (changes[:, spread > 0] / spread[spread > 0]).min(1)
    near, turn = steadiest[0], np.argmax(steadiest < steadiest[0] / 3)
    # A gait also comes back to where it was, but moves farther away on the way there.
    return bool(near > 0.1 and turn and steadiest[:turn].max() < 1.5 * near)


def jump_before(seen: Array, marks: Array) -> bool:
    """Whether the environment was reset before the rows that are marked as ends, and not after them."""
    rows = _sample(np.flatnonzero(marks[1:-1]) + 1)
    usual = _change(seen, anywhere := _sample(np.arange(len(seen) - 1)), 1)
    if len(anywhere) < FEWEST_PAIRS or len(rows) < 2:
        return False
    scale = np.where(usual.any(0), usual.mean(0), np.inf)
    before, after = (np.median((_change(seen, rows, ahead) / scale).max(1)) for ahead in (-1, 1))
    return bool(before > 3 * max(after, 1))


def jump_after(before: Array, after: Array, cuts: Array) -> bool:
    """Whether `before` differs from the next row of `after` at the cuts as it seldom does elsewhere."""
    samples = (_sample(np.flatnonzero(rows[:-1])) for rows in (cuts, ~cuts))
    there, elsewhere = (np.abs(after[rows + 1] - before[rows]) for rows in samples)
    return not len(elsewhere) or bool((np.median(there, 0) > np.quantile(elsewhere, 0.9, 0)).any())


def _sample(rows: Array) -> Array:
    return np.random.default_rng(0).choice(rows, min(len(rows), _MOST_PAIRS), replace=False)


def _change(seen: Array, rows: Array, ahead: Array | int) -> Array:
    others: Array = rows + ahead
    return np.asarray(np.abs(seen[others] - seen[rows]), float)
