"""The threads that act on what the core says of a run's pools, and on requests from any process.

One hears the events and coordinates pushes, and never waits. It leaves it to the other to start and end
members, which may take long.
"""

import contextlib
import functools
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

from shoal import _core
from shoal._client.layout import Layout
from shoal._client.mesh_ref import MeshRef
from shoal._client.pool import Pool
from shoal._errors import Error
from shoal._runtime import Runtime
from shoal._serde import failures
from shoal._serde.pickling import Pickler

from ..worker_group import WorkerGroup
from .channels import PoolChannels
from .members import Controller, Members
from .resize_server import ResizeServer
from .shared_answer import SharedAnswer
from .template import Template

Change = Callable[[Members], object]


class PoolSupervisor:
    def __init__(self, controller: Controller, driver: _core.Driver, runtime: Runtime) -> None:
        self._controller, self._driver, self._runtime = controller, driver, runtime
        self._pools: dict[int, Members] = {}  # until their meshes are stopped
        self._lock = threading.RLock()  # of their channels, and taken after the controller's
        self._changes = queue.SimpleQueue[tuple[int, Change] | None]()
        threading.Thread(target=self._hear_events, name="shoal-pools", daemon=True).start()
        threading.Thread(target=self._change_members, name="shoal-members", daemon=True).start()
        self.resizes = ResizeServer(runtime.folder, self._named)

    def serves(self, group: WorkerGroup) -> bool:
        return any(not pool.is_closed for pool in self._pools_on(group))

    def number_of(self, mesh: MeshRef, group: WorkerGroup) -> int | None:
        """Of the pool that just these workers have become."""
        ranks = set(group.ranks_of(mesh))
        for pool in [] if mesh._guest else self._pools_on(group):
            if {rank for member in pool.template.members for rank in member} == ranks:
                return pool.number
        return None

    def open(self, mesh: MeshRef, group: WorkerGroup, layout: Layout, along: object, limit: int) -> int:
        if mesh._guest:
            raise ValueError(
                f"mesh '{mesh.name}' lives inside another's workers, so it cannot be a pool, which replaces "
                "its own. Spawn it with beside= instead."
            )
        template = Template(mesh, group, layout, along)
        ranks = {rank for member in template.members for rank in member}
        for pool in self._pools_on(group):
            if (pool.template.members, pool.limit) == (template.members, limit):
                return pool.number
            if any(rank in ranks for member in pool.template.members for rank in member):
                raise ValueError(f"mesh '{mesh.name}' is a pool already, with other members or another limit")
        number = self._driver.open_pool(template.name, limit)

        def on_ready(index: int) -> None:
            self._changes.put((number, lambda pool: pool.on_ready(index)))

        with self._lock:
            channels = PoolChannels(self._driver, number, template.name, self._lock, on_ready)
            self._pools[number] = Members(self._controller, self._driver, template, limit, channels)
        return number

    def close_on(self, group: WorkerGroup) -> list[WorkerGroup]:
        """For a mesh's stop. Returns the workers that were added to its pools."""
        pools = self._pools_on(group)
        for pool in pools:
            pool.close(f"pool '{pool.template.name}' was stopped with its mesh", has_failed=False)
            with self._lock:
                del self._pools[pool.number]
        return [added for pool in pools for added in pool.added_groups()]

    def _named(self, name: str) -> Pool[Any]:
        with self._lock:
            pools = list(self._pools.values())
        if not (found := [pool for pool in pools if pool.template.name == name]):
            names = ", ".join(sorted({pool.template.name for pool in pools}))
            others = f"Its pools are: {names}" if names else "It has none"
            raise LookupError(f"this run has no pool named {name!r}. {others}")
        *others_open, last = [pool for pool in found if not pool.is_closed] or found[-1:]
        if others_open:
            raise LookupError(f"parts of mesh {name!r} are pools of their own, so resize them from Python")
        return Pool(last.template.mesh, last.number)

    def _pools_on(self, group: WorkerGroup) -> list[Members]:
        return [pool for pool in self._pools.values() if pool.template.group is group]

    def _hear_events(self) -> None:
        """Pushes go on only once the events that have come are taken in, since a large pool has many."""
        seconds: float | None = None
        while event := self._driver.next_pool_event(seconds):
            with self._lock:
                if event.kind is _core.PoolEventKind.timeout:
                    waits = [self._guarded(pool, pool.channels.advance) for pool in self._pools.values()]
                    seconds = min((wait for wait in waits if wait is not None), default=None)
                elif pool := self._pools.get(event.pool):
                    self._guarded(pool, functools.partial(self._handle, pool, event))
                    seconds = 0
        self._changes.put(None)

    def _guarded(self, pool: Members, work: Callable[[], float | None]) -> float | None:
        try:
            return None if pool.is_closed or self._controller.closed else work()
        except Exception:
            text = _failure_text(pool)
            pool.channels.close()
            self._changes.put((pool.number, lambda pool: pool.close(text, has_failed=True)))
            return None

    def _handle(self, pool: Members, event: _core.PoolEvent) -> None:
        if event.kind is _core.PoolEventKind.ready:
            pool.channels.on_built(event.member)
        elif event.kind is _core.PoolEventKind.gone:
            pool.count_gone(event.member)
            pool.channels.on_gone(event.member)
            self._changes.put((pool.number, lambda pool: pool.on_gone(event.member, event.cause)))
        else:
            (name, *arguments), _ = event.arguments.load()
            reply = functools.partial(
                self._reply, event.call, pool, "push" if name in ("ask", "tell") else name
            )
            if name == "tell":
                reply(None)
                pool.channels.on_message(event.caller, None, *arguments)
            elif name == "ask":
                pool.channels.on_message(event.caller, reply, *arguments)
            elif name == "replaced":
                reply(pool.replaced)
            else:
                arguments.append(event.caller)
                self._changes.put((pool.number, lambda pool: _serve(getattr(pool, name), arguments, reply)))

    def _change_members(self) -> None:
        for number, change in iter(self._changes.get, None):
            # That raises once the run has ended.
            with contextlib.suppress(Error), self._controller.changing():
                pool = self._pools.get(number)
                if pool and not (pool.is_closed or self._controller.closed):
                    try:
                        change(pool)
                    except Exception:  # or its calls would wait for ever for members that nobody starts
                        pool.close(_failure_text(pool), has_failed=True)

    def _reply(self, call: int, pool: Members, name: str, answer: object) -> None:
        if isinstance(answer, Exception):
            text = f"{name}() of pool '{pool.template.name}' failed: {failures.summary_of(answer)}"
            self._driver.refuse(call, text, failures.packed(self._runtime, answer))
            return
        shared = answer if isinstance(answer, SharedAnswer) else SharedAnswer(answer)
        if shared.blob is None:
            plain = _core.dump_plain(self._driver, shared.value)
            shared.blob = Pickler(self._runtime).pack(shared.value) if plain is None else plain
        self._driver.answer(call, shared.blob)


def _serve(request: Callable[..., None], arguments: list[object], reply: Callable[[object], None]) -> None:
    try:
        request(*arguments, reply)
    except (Error, ValueError) as error:
        reply(error)


def _failure_text(pool: Members) -> str:
    return f"pool '{pool.template.name}' has failed:\n{traceback.format_exc()}"
