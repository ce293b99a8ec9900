"""AReaL's FSDP actor, whose ranks each send their own shards into vLLM's workers."""

from __future__ import annotations

from typing import Any

from areal.engine import FSDPPPOActor
from areal.trainer.ppo.actor import PPOActorController
from areal.utils.network import format_hostport

from .. import vllm


class Actor(FSDPPPOActor):  # type: ignore[misc]
    """Takes the place of the `xccl` update, for which AReaL has already brought offloaded weights back."""

    _connection: vllm.Connection | None = None

    @classmethod
    def as_controller(cls, config: Any, scheduler: Any) -> _Controller:
        return _Controller(train_engine=cls, config=config, scheduler=scheduler)

    def connect_servers(self, urls: list[str]) -> None:
        """A job that recovers connects twice."""
        self._disconnect()
        with self._offload_aware_context():
            self._connection = vllm.connect(self.model, *urls, group=self.cpu_group)

    def destroy(self) -> None:
        self._disconnect()
        super().destroy()

    def _init_weight_update_from_distributed(self, meta: Any) -> None:
        """No process group joins the actor to the servers."""

    def _update_weights_from_distributed(self, meta: Any) -> None:
        assert self._connection
        # AReaL's pause cuts requests short, which is how it learns the version of each token.
        # The push starts with a collective, so the other ranks wait for this.
        if self.rank == 0:
            self.rollout_engine.pause_generation()
        self._connection.push()
        if self.rank == 0:
            self.rollout_engine.continue_generation()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class _Controller(PPOActorController):  # type: ignore[misc]
    def connect_engine(self, rollout: Any, meta: Any) -> None:
        super().connect_engine(rollout, meta)
        urls = [f"http://{format_hostport(server.host, server.port)}" for server in rollout.server_infos]
        self._custom_function_call("connect_servers", urls)
