"""The two ways in which ranks share a model. In both, gradients add up and weights learn in float32."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal import weights
from shoal.recipes._process_group import init_process_group
from shoal.recipes.grpo._model.pretrained import Pretrained


class Replicated:
    """The model stays in the type that it computes in, and is renewed from float32 copies of its weights."""

    loss_scale = 1

    def __init__(self, device: torch.device, *, learns: bool) -> None:
        self._device, self._learns = device, learns
        self.trained: dict[str, Tensor] = {}
        self._rounded: list[tuple[Tensor, Tensor]] = []  # each with its float32 weight
        if learns:
            _join_group(device)

    def load(self, start: Pretrained, dtype: torch.dtype, *, has_adapters: bool) -> Any:
        # Small updates round to nothing in 16 bits. peft keeps adapters in float32 whatever their base has.
        if self._learns and not has_adapters and dtype != torch.float32:
            exact = start.model(dtype=torch.float32).named_parameters()
            self.trained = {name: weight.detach().to(self._device) for name, weight in exact}
        return start.model(dtype=dtype)

    def place(self, root: Any, blocks: list[nn.Module]) -> None:
        root.to(self._device)
        if not self._learns:
            return
        used = {name: weight for name, weight in root.model.named_parameters() if weight.requires_grad}
        self.trained = {name: self.trained.get(name, weight) for name, weight in used.items()}
        weights.share(self.trained)  # on a CPU, a push is then one copy and not two
        # All gradients are views of one buffer: one all-reduce, which a rank with no rows can join too.
        sizes = [weight.numel() for weight in used.values()]
        self._gradient = torch.zeros(sum(sizes), device=self._device)
        for (name, exact), piece in zip(
            self.trained.items(), torch.split(self._gradient, sizes), strict=True
        ):
            exact.grad = piece.view_as(exact)
            if used[name] is not exact:
                self._rounded.append((used[name], exact))
                used[name].register_post_accumulate_grad_hook(functools.partial(_move_gradient, exact.grad))

    def passes(self, needed: int) -> int:
        return needed

    def zero_gradients(self) -> None:
        self._gradient.zero_()

    def add_up_gradients(self) -> None:
        if dist.get_world_size() > 1:
            dist.all_reduce(self._gradient)

    @torch.no_grad()
    def weights_changed(self) -> None:
        for rounded, exact in self._rounded:
            rounded.copy_(exact)


def _move_gradient(total: Tensor, weight: Any) -> None:
    total.add_(weight.grad)
    weight.grad = None


class Sharded:
    def __init__(self, device: torch.device, *, learns: bool) -> None:
        _join_group(device)
        self._device, self._learns = device, learns
        self.loss_scale = dist.get_world_size()  # FSDP takes the mean
        self.trained: dict[str, Tensor] = {}

    def load(self, start: Pretrained, dtype: torch.dtype, *, has_adapters: bool) -> Any:
        """Reads this rank's shards alone. Until `place`, the model's weights are untouched memory."""
        self._dtype, stored = dtype, torch.float32 if self._learns else dtype
        model = start.model(dtype=stored, device_map="meta")
        source = _read_shards(model, start, stored)
        self._shards = []
        blanks: dict[Tensor, nn.Parameter] = {}  # tied weights share one
        for path, module in model.named_modules():
            loaded = source.get_submodule(path)
            for name, _ in list(module.named_buffers(recurse=False)):
                setattr(module, name, getattr(loaded, name))
            for name, weight in list(module.named_parameters(recurse=False)):
                blank = nn.Parameter(torch.empty(weight.shape, dtype=stored), weight.requires_grad)
                setattr(module, name, blanks.setdefault(weight, blank))
                self._shards.append((module, name, getattr(loaded, name).detach().to_local()))
        return model

    def place(self, root: Any, blocks: list[nn.Module]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self._device.type, (dist.get_world_size(),))
        # Rotary tables and the like stay in the types that the model gave them.
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        for module in *reversed(blocks), root:
            fully_shard(module, mesh=mesh, mp_policy=precision)
        while self._shards:
            module, name, shard = self._shards.pop()
            getattr(module, name).detach().to_local().copy_(shard)
        self.trained = {
            name: weight for name, weight in root.model.named_parameters() if weight.requires_grad
        }

    def passes(self, needed: int) -> int:
        """Each pass is a collective, so all ranks make as many as the busiest, and at least one."""
        most = torch.tensor(max(needed, 1))
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most)

    def zero_gradients(self) -> None:
        for weight in self.trained.values():
            weight.grad = None

    def add_up_gradients(self) -> None:
        """The backward passes have done it."""

    def weights_changed(self) -> None:
        """Each pass casts them as it gathers them."""


def _read_shards(like: Any, start: Pretrained, dtype: torch.dtype) -> Any:
    """transformers reads only a rank's part of a sharded weight. Its own sharding would pick the device."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    kind, mesh = type(like), init_device_mesh("cpu", (dist.get_world_size(),))

    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        kind.__init__(self, *arguments, **keywords)
        fully_shard(self, mesh=mesh)

    # A checkpoint's conversions are looked up by the class's name.
    sharded = type(kind.__name__, (kind,), {"__init__": construct, "__module__": kind.__module__})
    return start.model(sharded, config=like.config, dtype=dtype)


def _join_group(device: torch.device) -> None:
    # Named, since torch would pick NCCL alone on a host with GPUs, and checkpoints need gloo.
    if not dist.is_initialized():
        init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")


def whole(tensor: Any) -> Tensor:
    """A collective, if the tensor is sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # type: ignore[no-any-return]
