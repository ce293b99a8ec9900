"""The learners' state on disk. It passes through the driver, so hosts need share no file system."""

import safetensors.torch
from torch import Tensor

import shoal
from shoal.recipes import BadInput
from shoal.recipes._output import Checkpoint, Output
from shoal.recipes.offline._learner import Learner

_FILE = "learner.safetensors"


def save(learners: shoal.Mesh[Learner], output: Output) -> int:
    """Returns the step, which is the learners' own: the driver may have been interrupted while they ran."""
    step, state = learners[0].one(Learner.state)().result()
    with output.checkpoint(step) as folder:
        (folder / _FILE).write_bytes(safetensors.torch.save(state))
    return step


def has_clone(state: dict[str, Tensor]) -> bool:
    return "policy.weights" in state


def read(checkpoint: Checkpoint) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(checkpoint.folder / _FILE)
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"cannot resume from {checkpoint.folder}: {error}") from None
