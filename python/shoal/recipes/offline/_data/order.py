"""Works out the order in which the rows were played."""

from dataclasses import dataclass, replace

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes.offline._data import neighbours
from shoal.recipes.offline._data.table import FLAGS
from shoal.recipes.offline._spaces import Array


@dataclass(frozen=True)
class Order:
    """Its other arrays are in the order of `rows`."""

    rows: Array
    lasts: Array  # the next row is of another episode, whatever the flags say
    missing: Array  # how many of the episode's steps the file lacks before the next row
    by_steps: bool = False
    by_links: bool = False


def find(source: str, columns: dict[str, Array], time_limit: int, is_trusted: bool) -> Order | None:
    """None if there is no telling, but each row has its next observation, and so needs no neighbour."""
    never = np.zeros(len(columns["rewards"]), bool)
    ids = _first_seen(columns.get("episode_id", never))
    flagged = np.any([columns.get(role, never) for role in FLAGS if role != "episode_starts"], 0)
    rows = np.argsort(ids, kind="stable")
    as_written = Order(rows, _differs_from_next(ids[rows]), np.zeros(len(rows), int))
    for order in _by_steps(as_written, ids, columns.get("steps")), as_written:
        if order and (is_trusted or _holds(order, columns, flagged)):
            if "next_observations" in columns and not columns.keys() & {*FLAGS, "episode_id"}:
                return replace(order, lasts=order.lasts | (~_meets(order, columns) & (order.missing == 0)))
            return order

    if "next_observations" not in columns:
        raise BadInput(
            f"{source}: its rows do not follow each other, as when they are shuffled or interleaved, or ends "
            "are marked a row late. Add a column next_observations, or the columns episode and step "
            "(--columns names them). If the rows are in order all the same, add --in-order"
        )
    if linked := _by_links(columns["observations"], columns["next_observations"], flagged, time_limit):
        return linked
    if "episode_id" in columns:  # to sum and count an episode's rows, it is enough that its end comes last
        return replace(as_written, rows=np.lexsort((flagged, ids)))
    return as_written if len(rows) < neighbours.FEWEST_PAIRS or _is_regular(as_written, flagged) else None


def _holds(order: Order, columns: dict[str, Array], flagged: Array) -> bool:
    """Whether the rows follow each other in this order, as far as can be seen."""
    marks = flagged[order.rows]
    if "episode_starts" in columns:
        marks |= np.append(columns["episode_starts"][order.rows][1:], False) & ~order.lasts
    inner = ~(marks | order.lasts) & (order.missing == 0)
    if "next_observations" in columns:
        return bool(2 * _meets(order, columns)[inner].sum() >= inner.sum())
    # Numbers that start again in each episode were not given after a shuffle, as a mere index may be.
    if order.by_steps and len(np.unique(columns["steps"])) < len(marks):
        return True
    seen = columns["observations"][order.rows]
    if neighbours.take_turns(seen) or neighbours.jump_before(seen, marks):
        return False
    is_grouped = marks.sum() > 1 and not order.by_steps and _are_grouped(columns["actions"])
    return _is_regular(order, marks) or (neighbours.are_close(seen, inner) and not is_grouped)


def _are_grouped(actions: Array) -> bool:
    """Whether the file was sorted by its discrete actions, which leaves like observations together."""
    if actions.ndim > 1 or len(actions) < neighbours.FEWEST_PAIRS:
        return False
    changes = np.diff(actions)
    return bool((changes.min() < 0) != (changes.max() > 0))


def _meets(order: Order, columns: dict[str, Array]) -> Array:
    """Whether each row's next observation is the next row's observation."""
    following, seen = columns["next_observations"][order.rows[:-1]], columns["observations"][order.rows[1:]]
    return np.append(np.isclose(following, seen, 1e-4, 1e-6).all(1), False)


def _first_seen(ids: Array) -> Array:
    """For each row, the first that has its id."""
    _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.asarray(firsts[inverse])


def _differs_from_next(values: Array) -> Array:
    return np.append(values[1:] != values[:-1], True)


def _by_steps(order: Order, ids: Array, steps: Array | None) -> Order | None:
    """Sorts by the steps if no id has one twice. Otherwise they may count through episode after episode."""
    if steps is None:
        return None
    rows, lasts = np.lexsort((steps, ids)), order.lasts
    strides = np.append(np.diff(steps[rows]), 0)
    if not strides[~lasts].all():
        rows = order.rows
        strides = np.append(np.diff(steps[rows]), 0)
        starts_again = np.append(steps[rows][1:] <= steps.min() + 1, True) & (strides <= 0)
        if np.mean(strides[~lasts] > 0) < 0.6 or (strides <= 0)[~(lasts | starts_again)].any():
            return None
        lasts = lasts | starts_again
    # A count, unlike a time, shows that rows are missing. One that is shared by all ids may skip theirs.
    ones, starts_anew = strides[~lasts] == 1, len(np.unique(steps)) < len(steps)
    counts = 4 * ones.sum() >= 3 * len(ones) or (starts_anew and ones.any() and not (steps % 1).any())
    return Order(rows, lasts, np.where(counts & ~lasts, strides - 1, 0).astype(int), by_steps=True)


def _by_links(observations: Array, following: Array, flagged: Array, time_limit: int) -> Order | None:
    """Follows each row with the only one whose observation is its next. None if many have no such row."""
    count = len(flagged)
    factors = np.random.default_rng(0).integers(2**64, size=observations.shape[1], dtype=np.uint64)
    own, wanted = (np.einsum("ij,j->i", seen.view(np.uint32), factors) for seen in (observations, following))
    keys, holders, counts = np.unique(own, return_index=True, return_counts=True)
    at = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    linked = (keys[at] == wanted) & (counts[at] == 1) & ~flagged
    linked &= np.bincount(at[linked], minlength=len(keys))[at] == 1
    loose = np.sum(~linked & ~flagged)  # unmarked time-outs, unfinished episodes and missing rows
    if 2 * linked.sum() < count or loose > count / time_limit + count / 500 + 16:
        return None

    # Each round doubles how far along its episode a row can see.
    last, distance = np.where(linked, holders[at], np.arange(count)), linked.astype(np.int64)
    for _ in range(count.bit_length()):
        if not linked[last].any():
            rows = np.lexsort((-distance, last))
            return Order(rows, ~linked[rows], np.zeros(count, int), by_links=True)
        last, distance = last[last], distance + distance[last]
    return None  # they go round in a circle


def _is_regular(order: Order, marks: Array) -> bool:
    """Whether the episodes' ends are marked where shuffling would not have left them."""
    if not marks.any():
        return False
    if not (marks & ~order.lasts).any():
        return True
    lengths = np.diff(np.flatnonzero(marks | order.lasts), prepend=-1)
    usual = np.median(lengths)
    return bool(usual > 1 and np.mean(lengths == usual) > 0.6)
