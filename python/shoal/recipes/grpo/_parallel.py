"""The two ways in which trainers share a model. In both, the ranks' gradients add up."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import weights


class Replicated:
    loss_scale = 1

    def __init__(self, model: Any, device: torch.device) -> None:
        model.to(device)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        weights.share(dict(enumerate(trained)))  # on a CPU, a push is then one copy and not two
        # All gradients are views of one buffer: one all-reduce, which a rank with no rows can join too.
        sizes = [weight.numel() for weight in trained]
        self._gradient = torch.zeros(sum(sizes), device=device)
        for weight, piece in zip(trained, torch.split(self._gradient, sizes), strict=True):
            weight.grad = piece.view_as(weight)
        self._trained = trained

    def passes(self, needed: int) -> int:
        return needed

    def zero_gradients(self) -> None:
        self._gradient.zero_()

    def add_up_gradients(self) -> None:
        dist.all_reduce(self._gradient)

    def clip_gradients(self, limit: float) -> float:
        return float(torch.nn.utils.clip_grad_norm_(self._trained, limit))


class Sharded:
    def __init__(self, model: Any, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.loss_scale = dist.get_world_size()  # FSDP takes the mean
        self._model = model
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        blocks = [
            block for block in model.modules() if type(block).__name__ in (model._no_split_modules or ())
        ]
        precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
        for module in *reversed(blocks), model:
            fully_shard(module, mesh=mesh, mp_policy=precision)

    def passes(self, needed: int) -> int:
        """Each pass is a collective, so all ranks make as many as the busiest, and at least one."""
        most = torch.tensor(max(needed, 1))
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most)

    def zero_gradients(self) -> None:
        self._model.zero_grad()

    def add_up_gradients(self) -> None:
        """The backward passes have done it."""

    def clip_gradients(self, limit: float) -> float:
        return float(whole(torch.nn.utils.clip_grad_norm_(self._model.parameters(), limit)))


def whole(tensor: Any) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[no-any-return]
