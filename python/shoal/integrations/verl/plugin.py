"""The `verl.plugins` entry point, which adds the checkpoint engine "shoal".

verl loads this in every process that imports it, whatever its version and whichever backend it will choose.
Its modules take seconds to import and load GPU libraries, so this waits until verl itself imports each.
Methods are wrapped under their own names, so Ray can still send verl's classes to a node without Shoal.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from .. import _vllm_plugin

worker_being_built: ContextVar[Any] = ContextVar("worker_being_built", default=None)
"""verl tells a checkpoint engine nothing of the model, or of the server, in the worker that makes it."""


def _noting_worker(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def note_and_build(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = worker_being_built.set(self)
        try:
            return build(self, *args, **kwargs)
        finally:
            worker_being_built.reset(token)

    return note_and_build


def _add_engine(package: Any) -> None:
    try:
        import_module("._engine", __package__)  # which registers itself, as it may be what is importing verl
    except Exception as error:
        reason = error

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise reason

        unfit = type("Unfit", (), {"__init__": refuse, "build_topology": refuse})
        package.CheckpointEngineRegistry.register("shoal")(unfit)
    else:
        worker = package.CheckpointEngineWorker
        worker.__init__ = _noting_worker(worker.__init__)


def _change_trainer(module: Any) -> None:
    worker = module.ActorRolloutRefWorker
    worker.init_model = _noting_worker(worker.init_model)


def _change_server(module: Any) -> None:
    server = module.vLLMHttpServer
    stock_extension, stock_rpc = server._get_worker_extension_cls, server.collective_rpc

    @functools.wraps(stock_extension)
    def extension(self: Any) -> Any:
        if getattr(getattr(self.config, "checkpoint_engine", None), "backend", None) == "shoal":
            return f"{__package__}._extension.Extension"
        return stock_extension(self)

    @functools.wraps(stock_rpc)
    async def collective_rpc(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        if str(method).startswith("shoal_"):  # verl 0.9 drops the workers' replies
            _vllm_plugin.register()  # which vLLM may not have loaded, and without which one replica answers
            return await self.engine.collective_rpc(method, *args, **kwargs)
        return await stock_rpc(self, method, *args, **kwargs)

    server._get_worker_extension_cls, server.collective_rpc = extension, collective_rpc


_CHANGES = {
    "verl.checkpoint_engine": _add_engine,
    "verl.workers.engine_workers": _change_trainer,
    "verl.workers.rollout.vllm_rollout.vllm_async_server": _change_server,
}


def _change(module: ModuleType) -> None:
    with contextlib.suppress(AttributeError):  # the engine tells those who choose it what is missing
        _CHANGES[module.__name__](module)


class _AfterImport:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _CHANGES or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find_spec(name)  # by the other finders
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve several
                    _change(module)

            loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, _AfterImport())
for _name in _CHANGES.keys() & sys.modules.keys():
    _change(sys.modules[_name])
