"""Tells the user what was read from the data, and what had to be assumed."""

from collections.abc import Collection, Iterator

from shoal.recipes.offline._data.episodes import Episodes
from shoal.recipes.offline._data.names import PANDAS_INDEX, ColumnRoles, in_short
from shoal.recipes.offline._data.order import Order
from shoal.recipes.offline._data.table import FLAGS
from shoal.recipes.offline._result import printed


def summary(source: str, found: Episodes, scale: float) -> Iterator[str]:
    episodes, returns = "no order", "unknown, as its episodes cannot be told"
    if len(each := found.returns):
        episodes = f"{len(each):,} episodes"
        returns = f"mean {printed(each.mean())}, worst {printed(each.min())}, best {printed(each.max())}"
    rows, terminals = len(found.terminals), found.terminals.sum()
    yield f"{source}: {rows:,} rows in {episodes}, of which {terminals:,} end in a terminal state"
    yield f"  returns: {returns}; rewards are multiplied by {scale:.3g}"


def columns_read(layout: ColumnRoles | None, played: Order | None) -> Iterator[str]:
    if layout is None:
        return
    roles = dict(layout.roles)
    if not (played and played.by_steps):
        roles.pop("steps", None)
    shown = (role if names == [role] else f"{role} ({in_short(names)})" for role, names in roles.items())
    yield f"  read: {', '.join(shown)}".replace(PANDAS_INDEX, "pandas' index")
    read = {PANDAS_INDEX, *(name for names in roles.values() for name in names)}
    if unread := [name for name in layout.names if name not in read]:
        yield f"  not read: {in_short(unread)}"


def assumptions(roles: Collection[str], played: Order | None, found: Episodes, limit: int) -> Iterator[str]:
    if played and played.by_links:
        yield "  its rows are out of order, so episodes were pieced together from their observations"
    if found.terminals.any() and not played and "timeouts" not in roles:
        yield "  it has no column of time-outs, so every end is taken for a terminal state"
    if found.terminals.any() and not any(role in roles for role in FLAGS):
        yield "  it does not say how episodes end, so an end before the limit is taken for a terminal state"
    if found.at_limit:
        at = f"the limit of {limit} steps"
        if found.limit != limit:
            at = f"{found.limit} steps, where the longest all stop (--time-limit sets the limit),"
        episodes = f"the {found.at_limit:,} episodes that reach {at}"
        yield f"  it has no column of time-outs, so {episodes} are taken to have timed out"
