"""A channel's targets, and what their workers tell it. Word from one that has gone counts for nothing."""

from __future__ import annotations

import pickle

from shoal import _core
from shoal._serde.pickling import Pickler
from shoal.weights._endpoint.pool import member as steps
from shoal.weights._endpoint.pool.channel import PoolChannel
from shoal.weights._endpoint.pool.protocol import TARGET

from ..shared_answer import SharedAnswer
from .plans import Plans
from .target import UNUSABLE, FedPool, Reply, Stage, Target, step_name


class Roster:
    def __init__(self, pool: FedPool, channel: PoolChannel) -> None:
        self.pool, self.channel, self._setup = pool, channel, channel._setup
        self.plans = Plans(pickle.loads(self._setup.descriptions))
        self.version = 0  # the newest
        self.targets: dict[int, Target] = {}  # by index
        self.by_worker: dict[int, Target] = {}
        self.is_connecting = True
        self.misfit = ""  # why a member cannot join, while that can still fail connect()
        self._pickled_setup = SharedAnswer(pickle.dumps(self._setup))
        self._joining: dict[bool, _core.Blob] = {}  # a call's arguments, by whether the member lacks weights

    def add(self, index: int, workers: list[int]) -> None:
        version, runtime = UNUSABLE if self.version else 0, self.channel._source._runtime
        target = self.targets[index] = Target(
            self.pool, runtime, self._setup.channel, index, workers, version
        )
        self.by_worker |= dict.fromkeys(workers, target)
        # They describe every source, so all members share one copy.
        if (lacks_weights := version == UNUSABLE) not in self._joining:
            arguments = step_name(steps.join), self.pool.pool, self._pickled_setup.value, lacks_weights
            self._joining[lacks_weights] = Pickler(runtime).pack((arguments, {}))
        target.call_packed(self._joining[lacks_weights])

    def remove(self, index: int) -> Target:
        target = self.targets.pop(index)
        target.stop_waiting()
        for worker in target.workers:
            del self.by_worker[worker]
        return target

    def close(self) -> None:
        for target in self.targets.values():
            target.stop_waiting()
            target.call(steps.close, self._setup.channel)

    def held(self) -> list[Target]:
        return [target for target in self.targets.values() if target.stage is not Stage.SERVING]

    def behind(self, version: int) -> list[Target]:
        return [target for target in self.targets.values() if target.version < version]

    def advance(self, wanted: int, now: float) -> None:
        """Holds those that lack that version, and releases the others."""
        for target in self.targets.values():
            if target.stage is Stage.HOLDING:
                target.align(now)
            elif target.stage in (Stage.TAKING, Stage.REPLACED):
                continue
            elif target.version >= wanted:
                if target.stage is not Stage.SERVING:
                    target.release()
            elif target.stage is not Stage.READY and now >= target.retry_at():
                target.hold(now)

    def on_setup(self, worker: int, reply: Reply) -> None:
        reply(self._pickled_setup)

    def on_plan(self, worker: int, reply: Reply, key: int) -> None:
        reply(self.plans.descriptions_in(key))

    def on_index(self, worker: int, reply: Reply, key: int, is_sender: bool) -> None:
        reply(self.plans.index_in(key, worker, is_sender))

    def on_introduce(self, worker: int, role: str, description: bytes) -> None:
        self.plans.introduce(worker, role, description)
        target = self.by_worker.get(worker)
        if role != TARGET or not target or target.has_joined or not self.plans.join(target):
            return
        if self.plans.has_weights(target):
            target.has_joined = True
            self.pool.review(target.index)
        else:
            names = f"{self._setup.source_name} to {self.pool.name}"
            self.on_misfit(
                worker, f"cannot connect {names}: no rank of member {target.index} has any weights"
            )

    def on_misfit(self, worker: int, error: str) -> None:
        if self.is_connecting:
            self.misfit = self.misfit or error
        elif target := self.by_worker.get(worker):
            target.replace(f"it could not join a channel: {error}")

    def on_seen(self, worker: int, version: int) -> None:
        """Its actor has read that version, which came by a channel into its mesh."""
        self.pool.last_version = max(self.pool.last_version, version)

    def on_holding(self, worker: int, attempt: int, count: int | None, is_ready: bool) -> None:
        if target := self.by_worker.get(worker):
            target.on_holding(worker, attempt, count, is_ready)

    def on_fault(self, worker: int, error: str) -> None:
        if target := self.by_worker.get(worker):
            target.on_fault(error)
