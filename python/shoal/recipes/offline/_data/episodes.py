"""Works out which rows make an episode, and tells terminal states from time-outs."""

from dataclasses import dataclass

import numpy as np

from shoal.recipes.offline._data import neighbours
from shoal.recipes.offline._data.order import Order
from shoal.recipes.offline._data.table import FLAGS
from shoal.recipes.offline._spaces import Array


@dataclass(frozen=True)
class Episodes:
    returns: Array  # empty if the episodes cannot be told
    successors: Array  # the row of that episode's next step, or -1
    terminals: Array
    limit: int  # the steps after which an episode is taken to have timed out
    at_limit: int  # ends that the file did not call time-outs, but that came there


def find(columns: dict[str, Array], order: Order | None, time_limit: int, is_limit_given: bool) -> Episodes:
    if order is None:
        terminals = _marked_ends(columns)[0]
        return Episodes(np.zeros(0), np.full(len(terminals), -1), terminals, time_limit, 0)
    rows = order.rows
    played = {role: values[rows] for role, values in columns.items() if role in (*FLAGS, "rewards")}
    if "episode_starts" in played:
        played["dones"] = played.get("dones", False) | np.append(played["episode_starts"][1:], False)
    elif not played.keys() & FLAGS:
        played["dones"] = np.append(order.lasts[:-1], False)
    terminals, timeouts, ends = _marked_ends(played)
    ends = ends | order.lasts

    late = np.zeros(len(rows), bool)
    if timeouts is None:
        starts = np.append(True, ends[:-1])
        clock = np.append(0, np.cumsum(1 + order.missing[:-1]))
        steps = clock - clock[starts][starts.cumsum() - 1] + 1
        if not is_limit_given:
            time_limit = _datas_limit(columns, rows, steps, ends, time_limit)
        late = steps % time_limit == 0
        ends |= late

    back = np.argsort(rows)
    successors = np.where(ends | (order.missing > 0), -1, np.roll(rows, -1))
    returns = np.bincount(ends.cumsum() - ends, played["rewards"])
    return Episodes(returns, successors[back], (terminals & ~late)[back], time_limit, int(late.sum()))


def _marked_ends(columns: dict[str, Array]) -> tuple[Array, Array | None, Array]:
    """Terminal states, time-outs if the file tells them, and ends of either kind."""
    never = np.zeros(len(columns["rewards"]), bool)
    timeouts, done = columns.get("timeouts"), columns.get("dones", never) | columns.get("episode_ends", never)
    # Gymnasium may set both flags, and then the state is terminal.
    terminals = columns.get("terminals", done if timeouts is None else done & ~timeouts)
    if timeouts is None and (others := columns.get("episode_ends", never) & ~terminals).any():
        timeouts = others
    return terminals, timeouts, terminals | done | (never if timeouts is None else timeouts)


def _datas_limit(columns: dict[str, Array], rows: Array, steps: Array, ends: Array, limit: int) -> int:
    """The environment's `limit`, unless the data shows that it was recorded with another."""
    lengths = steps[ends]
    longest = int(lengths.max())
    cuts = (steps % limit == 0) & ~ends
    if longest == limit or len(lengths) < 2:
        return limit
    before, after = columns.get("next_observations", columns["observations"]), columns["observations"]
    if cuts.any() and neighbours.jump_after(before[rows], after[rows], cuts):
        return limit
    *nearly, most = np.unique(lengths[lengths >= 0.9 * longest - 1], return_counts=True)[1]
    piles_up = most >= 3 * max(nearly, default=1)
    # An end that brings a reward of its own is a goal that was always reached in as many steps.
    rewards = columns["rewards"][rows]
    usual, final = rewards[~ends], np.median(rewards[steps == longest])
    if piles_up and len(usual) and usual.min() <= final <= usual.max():
        return longest
    return max(limit, longest + 1)
