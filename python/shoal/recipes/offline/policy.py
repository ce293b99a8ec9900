"""A trained policy: how it acts, and its files. It needs no cluster and no Gymnasium."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from shoal.recipes import BadInput
from shoal.recipes.offline._networks import policy_network
from shoal.recipes.offline._spaces import Array, Spaces

__all__ = ["Policy"]

_VERSION = 1
_DESCRIPTION = "policy.json"
_WEIGHTS = "policy.safetensors"


class Policy:
    """Takes the environment's observations and gives its likeliest actions, on the CPU."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        self._spaces, self._hidden = spaces, list(hidden)
        self._network = policy_network(spaces, hidden)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Reads the `policy` folder of a run. Raises `BadInput` if it is not one."""
        try:
            description = json.loads(Path(folder, _DESCRIPTION).read_text())
            if description["version"] != _VERSION:
                raise ValueError(f"its format is version {description['version']}, and this Shoal reads 1")
            policy = cls(Spaces(**description["spaces"]), description["hidden"])
            policy._network.load_state_dict(safetensors.torch.load_file(Path(folder, _WEIGHTS)))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            raise BadInput(f"cannot load a policy from {folder}: {' '.join(str(error).split())}") from error
        return policy

    def _save(self, folder: Path) -> None:
        description = {
            "version": _VERSION,
            "hidden": self._hidden,
            "spaces": dataclasses.asdict(self._spaces),
        }
        (folder / _DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")
        (folder / _WEIGHTS).write_bytes(safetensors.torch.save(self._network.state_dict()))

    def act(self, observation: Array | Mapping[str, Array]) -> Any:
        """An action for `env.step`."""
        return self.act_on_each([observation])[0]

    def act_on_each(self, observations: Sequence[Array | Mapping[str, Array]]) -> Array:
        rows = np.stack([self._spaces.flatten(observation) for observation in observations])
        with torch.no_grad():
            return self._spaces.to_env(self._network.likeliest(torch.from_numpy(rows)).numpy())
