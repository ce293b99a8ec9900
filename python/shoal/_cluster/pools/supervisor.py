"""The thread that acts on what the core says of a run's pools, and on requests from any process."""

import contextlib
import functools
import threading
import traceback

from shoal import _core
from shoal._client.layout import Layout
from shoal._client.mesh_ref import MeshRef
from shoal._errors import Error
from shoal._runtime import Runtime
from shoal._serde import failures

from ..worker_group import WorkerGroup
from .members import Controller, Members
from .template import Template


class PoolSupervisor:
    def __init__(self, controller: Controller, driver: _core.Driver, runtime: Runtime) -> None:
        self._controller, self._driver, self._runtime = controller, driver, runtime
        self._pools: dict[int, Members] = {}  # until their meshes are stopped
        threading.Thread(target=self._run, name="shoal-pools", daemon=True).start()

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
        pool = Members(self._controller, self._driver, template, limit)
        self._pools[pool.number] = pool
        return pool.number

    def close_on(self, group: WorkerGroup) -> list[WorkerGroup]:
        """For a mesh's stop. Returns the workers that were added to its pools."""
        pools = self._pools_on(group)
        for pool in pools:
            pool.close(f"pool '{pool.template.name}' was stopped with its mesh", has_failed=False)
            del self._pools[pool.number]
        return [added for pool in pools for added in pool.added_groups()]

    def _pools_on(self, group: WorkerGroup) -> list[Members]:
        return [pool for pool in self._pools.values() if pool.template.group is group]

    def _run(self) -> None:
        while event := self._driver.next_pool_event():
            with (
                contextlib.suppress(Error),
                self._controller.changing(),
            ):  # which raises once the run has ended
                pool = self._pools.get(event.pool)
                if pool and not (pool.is_closed or self._controller.closed):
                    self._handle(pool, event)

    def _handle(self, pool: Members, event: _core.PoolEvent) -> None:
        try:
            if event.kind is _core.PoolEventKind.ready:
                pool.on_ready(event.member)
            elif event.kind is _core.PoolEventKind.gone:
                pool.on_gone(event.member, event.cause)
            else:
                self._serve(pool, event)
        except Exception:  # or its calls would wait for ever for members that nobody starts
            pool.close(f"pool '{pool.template.name}' has failed:\n{traceback.format_exc()}", has_failed=True)

    def _serve(self, pool: Members, request: _core.PoolEvent) -> None:
        (name, *arguments), _ = request.arguments.load()
        reply = functools.partial(
            self._reply, request.call, f"{name}() of pool '{pool.template.name}' failed:"
        )
        try:
            getattr(pool, name)(*arguments, reply)
        except (Error, ValueError) as error:
            reply(error)

    def _reply(self, call: int, text: str, error: Exception | None) -> None:
        if error is None:
            self._driver.answer(call)
        else:
            self._driver.refuse(
                call, f"{text} {failures.summary_of(error)}", failures.packed(self._runtime, error)
            )
