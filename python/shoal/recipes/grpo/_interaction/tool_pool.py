"""The tool pool, as the driver starts it and as episodes call it."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import shoal
from shoal import rollouts
from shoal.recipes import BadInput
from shoal.recipes.grpo._interaction.result import Failure, Text
from shoal.recipes.grpo._interaction.worker import ToolWorker
from shoal.recipes.grpo._options import Options

T = TypeVar("T")

_NARROWING = 4  # how many times fewer share a worker after each loss
_SECONDS_TO_HEAR = 1  # of a death, once a key has moved
# It would upload each episode to OpenAI. The user's own value wins.
_NO_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"


def spawn_tools(cluster: shoal.Cluster, options: Options, hosts: int | None) -> shoal.Pool[ToolWorker] | None:
    """None if no code of the user's needs it. It waits, so as to find their mistakes before a model loads."""
    if not options.named_code:
        return None
    env = {_NO_TRACING: os.environ.get(_NO_TRACING, "1")}
    mesh = cluster.spawn(ToolWorker, options.tool_workers, name="tool", hosts=hosts, env=env)(options)
    try:
        mesh.ready()
    except BadInput as error:  # it needs no word on the worker that raised it
        raise BadInput(str(error)) from None
    return mesh.pool()


def sources(pool: shoal.Pool[ToolWorker] | None) -> dict[str, str]:
    """A digest of each of the user's files."""
    return {} if pool is None else pool.call(ToolWorker.sources)().result()


class ToolPool:
    def __init__(self, pool: shoal.Pool[ToolWorker], options: Options) -> None:
        self.failure: Exception | None = None  # of the pool itself
        self._pool, self._seconds = pool, options.tool_timeout
        self._placed = 0

    def functions(self) -> dict[str, bool]:
        """Whether each of `--tools` is async."""
        return self._pool.call(ToolWorker.functions)().result()

    async def call(
        self, method: Callable[..., Any], key: str | None, *arguments: Any, deadline: float | None = None
    ) -> Any:
        future = None
        try:
            future = self._pool.call(method, key=key, deadline=deadline)(*arguments)
            return await future
        except shoal.Error as error:
            self._note(error)
            raise
        finally:
            if future:  # even one that is done may have an error that came too late to be read
                future.cancel(running=True)

    async def timed(self, method: Callable[..., Any], key: str | None, *arguments: Any) -> Text | Failure:
        """A tool's call. A death is raised, since it may be another call's fault."""
        try:
            return await self.call(method, key, *arguments, deadline=self._seconds)  # type: ignore[no-any-return]
        except shoal.WorkerDied:
            raise
        except shoal.DeadlineExceeded:
            return Failure.timeout(self._seconds, f"It was cancelled after {self._seconds:g} s.")

    def failure_of(self, error: shoal.Error) -> Failure:
        is_late = isinstance(error, shoal.DeadlineExceeded)
        return Failure.timeout(self._seconds, error) if is_late else Failure.crash(error)

    async def placed(
        self,
        chat: rollouts.Chat,
        work: Callable[[str], Awaitable[T]],
        *,
        crowd: int | None = None,
        restarts: bool = False,
    ) -> T:
        """Does `work` with the key of a place in a worker, which at most `crowd` places share.

        Nobody can tell which of them ended a worker. So each goes again in a smaller crowd, until the one at
        fault is alone, and only that one raises `WorkerDied`. With `restarts`, its episode begins anew too.
        """
        self._placed += 1
        try:
            while True:
                key, has_begun = uuid.uuid4().hex, False
                place = self._pool.stream(ToolWorker.hold, key=key)(key, crowd)
                try:
                    with chat.waiting():
                        await anext(aiter(place))
                    has_begun = True
                    return await work(key)
                except (shoal.WorkerDied, shoal.KeyMoved) as loss:
                    if not has_begun:
                        continue
                    with chat.waiting():
                        death = await _death_at(place)
                    if death and not isinstance(death, shoal.HostLost):
                        if crowd == 1:
                            raise (loss if isinstance(loss, shoal.WorkerDied) else death) from None
                        crowd = max(1, (crowd or self._placed // max(1, len(self._pool))) // _NARROWING)
                except shoal.Error as error:
                    self._note(error)
                    raise
                finally:
                    place.close()
                    self._pool.release(key)
                replays = chat.episode.counts["replays"]
                if restarts:
                    chat.restart()
                chat.episode.counts["replays"] = replays + 1
        finally:
            self._placed -= 1

    def _note(self, error: shoal.Error) -> None:
        if not isinstance(error, shoal.WorkerDied | shoal.KeyMoved | shoal.DeadlineExceeded):
            self.failure = error


async def _death_at(place: shoal.Stream[None]) -> shoal.WorkerDied | None:
    """A key that has moved does not say why. None if its worker is only leaving, as the pool shrinks."""
    try:
        async with asyncio.timeout(_SECONDS_TO_HEAR):
            await anext(aiter(place), None)
    except shoal.WorkerDied as death:
        return death
    except TimeoutError:
        pass
    return None
