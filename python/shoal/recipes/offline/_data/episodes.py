"""Works out which rows make an episode, and tells terminal states from time-outs."""

from dataclasses import dataclass

import numpy as np

from shoal.recipes.offline._spaces import Array


@dataclass(frozen=True)
class Episodes:
    numbers: Array  # each row's episode, counted from 0
    successors: Array  # the next row of that episode, or -1
    terminals: Array
    at_limit: int  # ends that the file did not call time-outs, but that came at the time limit


def find(columns: dict[str, Array], time_limit: int) -> Episodes:
    rows = len(columns["rewards"])
    never = np.zeros(rows, bool)
    timeouts, done = columns.get("timeouts", never), columns.get("dones", never)
    if "episode_starts" in columns:
        done = done | np.append(columns["episode_starts"][1:], False)
    # Gymnasium may set both flags, and then the state is terminal. `dones` does not tell them apart.
    terminals = columns.get("terminals", done & ~timeouts)

    # Parallel environments interleave their episodes, so look at the rows by id, in the file's order.
    ids = columns.get("episode_id", never)
    order = np.argsort(ids, kind="stable")
    ends = (terminals | timeouts | done)[order] | np.append(ids[order][1:] != ids[order][:-1], True)

    late = never
    if "timeouts" not in columns:
        starts = np.append(True, ends[:-1])
        steps = np.arange(rows) - np.flatnonzero(starts)[starts.cumsum() - 1] + 1
        late = np.empty(rows, bool)
        late[order] = steps % time_limit == 0
        ends |= late[order]

    numbers, successors = np.empty(rows, np.int64), np.empty(rows, np.int64)
    numbers[order] = ends.cumsum() - ends
    successors[order] = np.where(ends, -1, np.roll(order, -1))
    return Episodes(numbers, successors, terminals & ~late, int(late.sum()))
