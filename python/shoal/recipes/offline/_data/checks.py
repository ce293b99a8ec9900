"""Refuses a table that is damaged or does not fit the environment, and gives its columns one shape."""

import contextlib
import math

import numpy as np

from shoal.recipes import BadInput
from shoal.recipes.offline._data.table import IDS, Table
from shoal.recipes.offline._environment import Environment
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._spaces import Array

_ROUNDING = 1e-4  # of the range: how far an action may lie outside its bounds


def checked(table: Table, env: Environment, options: Options) -> dict[str, Array]:
    """Observations and actions have two axes, and the rest one. Actions are as the networks take them."""
    lengths = {role: len(values) if values.ndim else 0 for role, values in table.columns.items()}
    if not any(lengths.values()):
        raise BadInput(f"{table.source} has no rows")
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{length} {role}" for role, length in lengths.items())
        raise BadInput(f"{table.source} has columns of different lengths: {counts}")

    columns: dict[str, Array] = {}
    for role, values in table.columns.items():
        if role in IDS:
            ids = np.unique(_rows(table, role, 1, "a transition")[:, 0], return_inverse=True)[1]
            columns["episode_id"] = columns.get("episode_id", 0) * len(ids) + ids
        elif role == "steps":
            if (steps := _steps(values)) is not None:
                columns[role] = steps
        elif values.dtype.kind not in "biuf":
            raise BadInput(f"{table.source}: {role} must be numbers, not {values.dtype.name}")
        elif role.endswith("observations"):
            columns[role] = _numbers(table, role, env.spaces.observation_size, env.spec.id)
        elif role == "actions":
            columns[role] = _actions(table, env, options)
        elif role == "rewards":
            columns[role] = _numbers(table, role, 1, "a transition")[:, 0]
        else:
            columns[role] = _flags(table, role)
    return columns


def _rows(table: Table, role: str, width: int, needed_by: str) -> Array:
    values = table.columns[role]
    if (found := math.prod(values.shape[1:])) != width:
        raise BadInput(f"{table.source}: each row of {role} has {found} numbers, but {needed_by} has {width}")
    return values.reshape(len(values), width)


def _numbers(table: Table, role: str, width: int, needed_by: str) -> Array:
    values = _rows(table, role, width, needed_by)
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32, copy=False)
    unfit = ~np.isfinite(narrowed)
    table.refuse(unfit, lambda row: f"{role} has {values[row][unfit[row]][0]}, which is not a finite float32")
    return narrowed


def _steps(values: Array) -> Array | None:
    """None unless they are numbers or times, as the column may be about something else."""
    if values.dtype.kind in "USO":
        with contextlib.suppress(ValueError, TypeError):
            values = values.astype(float)
    if values.dtype.kind not in "iufmM" or values.size != len(values) or not np.isfinite(values).all():
        return None
    return np.asarray(values - values.min(), float).ravel()  # a float cannot hold a time in nanoseconds


def _flags(table: Table, role: str) -> Array:
    values = _rows(table, role, 1, "a transition")[:, 0]
    table.refuse((values != 0) & (values != 1), lambda row: f"{role} has {values[row]}, not true or false")
    return values.astype(bool)


def _actions(table: Table, env: Environment, options: Options) -> Array:
    spaces, name = env.spaces, env.spec.id
    actions = _numbers(table, "actions", len(spaces.low), name)
    if spaces.discrete:
        first, last = spaces.low[0], spaces.high[0]
        table.refuse(
            (actions < first) | (actions > last) | (actions != actions.round()),
            lambda row: (
                f"the action is {actions[row, 0]:g}, but {name}'s are the whole numbers {first} to {last}"
            ),
        )
        return spaces.from_env(actions)

    if options.unit_actions is None and not (np.allclose(spaces.low, -1) and np.allclose(spaces.high, 1)):
        _refuse_if_they_seem_scaled(table, actions, name)
    scaled = actions if options.unit_actions else spaces.from_env(actions)
    outside = np.abs(scaled) > 1 + 2 * _ROUNDING

    def fault(row: int) -> str:
        at = int(outside[row].argmax())
        low, high = (-1, 1) if options.unit_actions else (spaces.low[at], spaces.high[at])
        advice = "Check --env, or add --clip-actions"
        if options.unit_actions is None and (low, high) != (-1, 1):
            advice += ", with --unit-actions if RLlib recorded it"
        return f"the action has {actions[row, at]:g}, outside the bounds {low:g} to {high:g}. {advice}"

    if not options.clip_actions:
        table.refuse(outside, fault)
    return scaled.clip(-1, 1)


def _refuse_if_they_seem_scaled(table: Table, actions: Array, env: str) -> None:
    """RLlib records its policy's outputs, from before they are clipped and stretched to the bounds."""
    names = set(table.layout.names if table.layout else ())
    is_rllibs = "eps_id" in names and bool(names & {"action_logp", "action_dist_inputs"})
    if np.abs(actions).max() > 1:
        if is_rllibs:
            raise BadInput(
                f"{table.source}: RLlib recorded its actions, by default not in {env}'s units. "
                "Add --unit-actions --clip-actions, or --no-unit-actions if normalize_actions was off"
            )
    elif is_rllibs or min(np.sum(actions == -1), np.sum(actions == 1)) >= max(10, actions.size / 200):
        raise BadInput(
            f"{table.source}: its actions keep within -1 and 1, which are not {env}'s bounds. If they are "
            "scaled, as RLlib and Stable Baselines record them, add --unit-actions. "
            "If not, add --no-unit-actions"
        )
