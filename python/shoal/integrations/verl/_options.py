"""What verl asks of Ray for a group's workers, as the options of `spawn`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import shoal

# verl replaces these with its own on Ray too.
_REPLACED_OPTIONS = {"name", "runtime_env"}


class Request(NamedTuple):
    bundle: tuple[Any, int]
    variables: dict[str, str | None]


class RequestTaker:
    """Stands in for a role while verl lays out its workers, and gives a Request in place of each actor."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self._options: dict[str, Any] = {}

    def update_options(self, options: dict[str, Any]) -> None:
        self._options |= options

    def __call__(self, placement_group: Any, placement_group_bundle_idx: int, **_: Any) -> Request:
        bundle = placement_group, int(placement_group_bundle_idx)
        return Request(bundle, self._options["runtime_env"]["env_vars"])


def variables_of(request: Request, more: Mapping[str, str | None]) -> dict[str, str | None]:
    """As verl's workers find them under Ray. Shoal sets the ranks, and the master if verl has not."""
    verls = {
        name: value
        for name, value in request.variables.items()
        if value is not None and name not in ("RANK", "WORLD_SIZE")
    }
    # With the first, a Worker would take its GPU's name for an index. The second is for a job's own driver.
    of_ray = "RAY_EXPERIMENTAL_NOSET_", "RAY_JOB_CONFIG_JSON_ENV_VAR"
    unset = {name: None for name in (*os.environ, *more, *verls) if name.startswith(of_ray)}
    return {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", **more, **verls, **unset}


def actor_options(role: Any, use_gpu: bool) -> dict[str, Any]:
    """Ray's options for a role's actors, as those of `spawn`."""
    given = {**getattr(role.cls, "_default_options", {}), **role._options, **role._additional_resource}
    replaced = _REPLACED_OPTIONS | ({"num_gpus"} if use_gpu else set())
    asked = {name: value for name, value in given.items() if value and name not in replaced}
    cpus = asked.pop("num_cpus", None)
    if asked:
        raise shoal.Error(
            f"Shoal's workers cannot follow Ray's actor options {asked}. Leave them out; "
            "spawn_options= takes Shoal's own, such as resources in {'ray': {'resources': ...}}."
        )
    return {"threads": max(1, int(cpus))} if cpus else {}
