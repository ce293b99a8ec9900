"""A small torch model as the ranks of either side of a push hold it. These functions run in those ranks."""

import functools
from dataclasses import dataclass, field

import torch
from tensor_values import check, poison, values

import shoal
from shoal import weights

# On a GPU the first is large enough for an allocation of its own; torch packs the others into one.
SHAPES = {"embed": (700, 520), "proj": (130, 258), "norm": (522,), "scale": (), "empty": (0, 4)}
TIES = {"head": "embed"}


@dataclass(frozen=True)
class Side:
    device: str = "cuda"
    dtype: torch.dtype = torch.float32
    axis: int | None = None  # along which the ranks share each matrix; else they are replicas
    is_transposed: bool = False
    dtypes: dict = field(default_factory=dict)  # by name, where they differ from the rest
    devices: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=SHAPES.copy)

    def dtype_of(self, name):
        return self.dtypes.get(name, self.dtype)

    def device_of(self, name):
        return self.devices.get(name, self.device)

    def whole(self, name, version, every):
        return _whole(name, self.shapes[name], self.dtype_of(name), version, every)


def allocate(actor, side, place=None):
    """New memory, poisoned. `place` is a rank and the side's size, if they are not those of the mesh."""
    actor.side, actor.shards = side, {}
    actor.place = place or (shoal.context().rank, shoal.context().size)
    for name, shape in side.shapes.items():
        part, offset = _cut(actor, poison(shape, side.dtype_of(name)))
        if side.is_transposed and part.ndim == 2:
            tensor = part.T.contiguous().to(side.device_of(name)).T
        else:
            tensor = part.contiguous().to(side.device_of(name))
        actor.shards[name] = weights.Shard(tensor, shape, offset)


def shards(actor):
    return actor.shards | {name: actor.shards[first] for name, first in TIES.items()}


def one_at_a_time(actor):
    """Through one buffer, as a trainer that gathers its weights gives them."""
    buffer = torch.empty(2 << 20, dtype=torch.uint8, device=actor.side.device)
    for name, shard in shards(actor).items():
        lent = buffer[: shard.tensor.nbytes].view(shard.tensor.dtype).view(shard.tensor.shape)
        synchronize(actor)
        yield name, weights.Shard(lent.copy_(shard.tensor), shard.shape, shard.offset)


def load(actor, pairs):
    """Keeps whole tensors in place of its own, and returns their size."""
    actor.shards = {name: weights.Shard(tensor, (), ()) for name, tensor in pairs}
    assert actor.shards.keys() == SHAPES.keys() | TIES.keys()
    return sum(shard.tensor.nbytes for shard in actor.shards.values())


def train(actor, version, every=1):
    _write(actor, lambda name: actor.side.whole(name, version, every))


def spoil(actor):
    _write(actor, lambda name: poison(actor.side.shapes[name], actor.side.dtype_of(name)))


def verify(actor, source, version, every=1):
    synchronize(actor)  # whatever `spoil` has left to do would show
    for label, shard in actor.shards.items():
        name = TIES.get(label, label)
        expected = _cut(actor, source.whole(name, version, every))[0]
        expected = expected.to(actor.side.dtype_of(name))
        check(shard.tensor, expected, actor.side.device_of(name), f"version {version} of {label}")


def synchronize(actor):
    if "cuda" in map(actor.side.device_of, SHAPES):
        torch.cuda.synchronize()


def _cut(actor, whole):
    """This rank's part, and its offset."""
    offset, axis, (rank, size) = [0] * whole.ndim, actor.side.axis, actor.place
    if axis is None or whole.ndim < 2:
        return whole, offset
    offset[axis], end = (whole.shape[axis] * edge // size for edge in (rank, rank + 1))
    return whole.narrow(axis, offset[axis], end - offset[axis]), offset


@functools.cache
def _whole(name, shape, dtype, version, every):
    """One element in `every` depends on the version."""
    whole, changed = (values(shape, dtype, name, its) for its in (None, version))
    whole.view(-1)[::every] = changed.view(-1)[::every]
    return whole


def _write(actor, make):
    """What is on the GPU is still being written when this returns."""
    targets, sources = [], []
    for name, shard in actor.shards.items():
        part = _cut(actor, make(name))[0].to(shard.tensor.device)
        if part.is_cuda:
            targets.append(shard.tensor)
            sources.append(part)
        else:
            shard.tensor.copy_(part)
    if targets:
        actor.copy_slowly(targets, sources)
