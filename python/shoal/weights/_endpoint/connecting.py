"""connect(): checks its arguments, and makes the channel that suits the target."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shoal._client.mesh import Mesh
from shoal._client.mesh_ref import MeshRef
from shoal._client.pool import Pool
from shoal._serde.pickling import dumps_in_band

from .._plan.shards import Pairs, Weights
from .._transport.choice import checked_name
from .._transport.connections import checked_encrypt
from .channel import Channel
from .ends import Setup
from .mesh_channel import connect_meshes
from .pool.channel import connect_pool

S = TypeVar("S")
D = TypeVar("D")


def connect(
    source: Mesh[S],
    source_weights: Callable[[S], Weights | Pairs] | str,
    target: Mesh[D] | Pool[D],
    target_weights: Callable[[D], Weights | Pairs] | str,
    *,
    delta: bool = False,
    snapshot: bool = False,
    transport: str | None = None,
    encrypt: bool | None = None,
    only_from: Mapping[str, int] | None = None,
    before: Callable[[D], object] | str | None = None,
    after: Callable[[D, int], object] | str | None = None,
) -> Channel:
    """Plans how every element of the target's weights is filled from the source tensor of the same name.

    Each function is a method, its name, or any function of the actor. Raises `shoal.Error`, with the targets
    untouched, unless every target element has exactly one source.

    Args:
        delta: Send only the elements that have changed. Sources then keep a copy of what they sent.
        snapshot: Free the source as soon as it has copied its shards. Each rank keeps that one copy, on the
            shards' own devices.
        transport: To use in place of the best that each pair of ranks has; see docs/transports.md.
        encrypt: By default TCP between hosts has TLS, and NCCL and NIXL, which have none, may be chosen. True
            rules them out. False takes TLS off, so that the network can read and change the weights.
            SHOAL_ENCRYPT_WEIGHTS, as 1 or 0, changes the default.
        only_from: The source rank that counts, for names on which the ranks differ: `{"*.running_mean": 0}`.
        before: Runs on each target rank before a push writes, to pause what is in flight. It may be async.
        after: Runs once the weights are whole again, and is given their version. It may be async.
    """
    if not isinstance(source, Mesh):
        raise TypeError(f"connect() takes a mesh as its source, not a {type(source).__name__}")
    if not isinstance(target, Mesh | Pool):
        raise TypeError(f"connect() takes a mesh or a pool as its target, not a {type(target).__name__}")
    mesh = target._mesh if isinstance(target, Pool) else target
    if source._runtime is not mesh._runtime:
        raise ValueError("connect() joins meshes of one cluster; between two, use a Sender and a Receiver")
    hooks = [hook if hook is None else _function_of(mesh, hook) for hook in (before, after)]
    of_source = dumps_in_band(_function_of(source, source_weights))
    of_target = dumps_in_band(_function_of(mesh, target_weights))
    setup = Setup(
        os.urandom(8).hex(),
        source.name,
        (source._guest, mesh._guest),
        bool(delta),
        bool(snapshot),
        checked_name(transport),
        checked_encrypt(encrypt),
        _checked_ranks(only_from or {}, source),
        of_source,
        of_target,
        dumps_in_band(hooks),
        b"",
        any(hooks),
    )
    if isinstance(target, Pool):
        return connect_pool(source, target, setup)
    return connect_meshes(source, target, setup)


async def connect_async(
    source: Mesh[S],
    source_weights: Callable[[S], Weights | Pairs] | str,
    target: Mesh[D] | Pool[D],
    target_weights: Callable[[D], Weights | Pairs] | str,
    *,
    delta: bool = False,
    snapshot: bool = False,
    transport: str | None = None,
    encrypt: bool | None = None,
    only_from: Mapping[str, int] | None = None,
    before: Callable[[D], object] | str | None = None,
    after: Callable[[D, int], object] | str | None = None,
) -> Channel:
    """As `connect`, without blocking the event loop. If it is cancelled, the channel is closed once made."""
    import asyncio

    from shoal._client.awaiting import in_a_thread

    connecting = functools.partial(
        connect,
        source,
        source_weights,
        target,
        target_weights,
        delta=delta,
        snapshot=snapshot,
        transport=transport,
        encrypt=encrypt,
        only_from=only_from,
        before=before,
        after=after,
    )

    def close(made: asyncio.Future[Channel]) -> None:
        if not (made.cancelled() or made.exception()):
            made.result().close()

    made = asyncio.ensure_future(in_a_thread(connecting))
    try:
        return await asyncio.shield(made)
    except asyncio.CancelledError:
        made.add_done_callback(close)
        raise


def _checked_ranks(only_from: Mapping[str, int], source: Mesh[Any]) -> dict[str, int]:
    if not isinstance(only_from, Mapping):
        raise TypeError(
            f"only_from maps names or patterns to ranks, as in {{'*.mean': 0}}; not {only_from!r}"
        )
    for pattern, rank in only_from.items():
        if not isinstance(pattern, str) or rank not in range(len(source)):
            raise ValueError(
                f"only_from maps names or patterns to the {len(source)} ranks of {source.name}, "
                f"not {pattern!r} to {rank!r}"
            )
    return dict(only_from)


def _function_of(mesh: MeshRef, function: Callable[..., Any] | str) -> Callable[..., Any] | str:
    # A method goes by name, so that an override of it is the one that runs.
    if isinstance(function, str) or mesh._actor.name_of(function):
        return mesh._actor.method_name(function)
    if not callable(function):
        raise TypeError(
            f"connect() takes a method, its name or a function of the actor, not a {type(function).__name__}"
        )
    return function
