"""What only the driver can do to a mesh."""

from collections.abc import Mapping
from typing import Any, Protocol

from shoal import _core
from shoal._client.future import Future
from shoal._client.layout import Layout
from shoal._client.mesh_ref import MeshRef
from shoal._runtime import Runtime


class Controller(Protocol):
    def restart(self, mesh: MeshRef, only_dead: bool) -> None: ...
    def stop(self, mesh: MeshRef, wait: bool | None) -> None: ...
    def should_wait(self, wait: bool | None) -> bool: ...
    def pooled_mesh(self, name: str) -> Any: ...
    def pool_of(self, mesh: MeshRef) -> int | None: ...
    def open_pool(self, mesh: MeshRef, layout: Layout, along: object, limit: int) -> int: ...
    def constructions_of(self, mesh: MeshRef) -> list[Future[Any]]: ...
    def variables_of(self, mesh: MeshRef) -> list[Mapping[str, str]]: ...


class DriverRuntime(Runtime):
    is_driver = True

    def __init__(self, run: str, folder: str, node: _core.Node, controller: Controller) -> None:
        super().__init__(run, folder, node)
        self.controller = controller
