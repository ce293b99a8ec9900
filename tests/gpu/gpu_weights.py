"""A small model as the ranks of either side hold it, and the ways to push it."""

from dataclasses import dataclass, field

import torch
from gpu_actors import PATIENCE, Worker, run
from tensor_values import check, poison, values

import shoal
from shoal import weights

# The first is large enough for an allocation of its own; torch packs the others into one.
SHAPES = {"embed": (700, 520), "proj": (130, 258), "norm": (522,), "scale": (), "empty": (0, 4)}


@dataclass(frozen=True)
class Side:
    device: str = "cuda"
    dtype: torch.dtype = torch.float32
    axis: int | None = None  # along which the ranks share each matrix; else they are replicas
    is_transposed: bool = False
    dtypes: dict = field(default_factory=dict)  # by name, where they differ from the rest
    devices: dict = field(default_factory=dict)

    def dtype_of(self, name):
        return self.dtypes.get(name, self.dtype)

    def device_of(self, name):
        return self.devices.get(name, self.device)

    def cut(self, whole):
        """This rank's part, and its offset."""
        offset, place = [0] * whole.ndim, shoal.context()
        if self.axis is None or whole.ndim < 2:
            return whole, offset
        step = whole.shape[self.axis] // place.size
        offset[self.axis] = place.rank * step
        return whole.narrow(self.axis, place.rank * step, step), offset


def whole_of(name, source, version, every=1):
    """One element in `every` depends on the version."""
    whole, changed = (values(SHAPES[name], source.dtype_of(name), name, its) for its in (None, version))
    whole.view(-1)[::every] = changed.view(-1)[::every]
    return whole


def allocate(actor, side):
    """New memory, poisoned."""
    actor.side, actor.shards = side, {}
    for name, shape in SHAPES.items():
        part, offset = side.cut(poison(shape, side.dtype_of(name)))
        if side.is_transposed and part.ndim == 2:
            tensor = part.T.contiguous().to(side.device_of(name)).T
        else:
            tensor = part.contiguous().to(side.device_of(name))
        actor.shards[name] = weights.Shard(tensor, shape, offset)


def shards(actor):
    return actor.shards | {"head": actor.shards["embed"]}


def one_at_a_time(actor):
    """Through one buffer, as a trainer that gathers its weights gives them."""
    buffer = torch.empty(2 << 20, dtype=torch.uint8, device=actor.side.device)
    for name, shard in shards(actor).items():
        lent = buffer[: shard.tensor.nbytes].view(shard.tensor.dtype).view(shard.tensor.shape)
        torch.cuda.synchronize()
        yield name, weights.Shard(lent.copy_(shard.tensor), shard.shape, shard.offset)


def write(actor, make):
    """What is on the GPU is still being written when this returns."""
    targets, sources = [], []
    for name, shard in actor.shards.items():
        part = actor.side.cut(make(name))[0].contiguous().to(shard.tensor.device)
        if part.is_cuda:
            targets.append(shard.tensor)
            sources.append(part)
        else:
            shard.tensor.copy_(part)
    actor.copy_slowly(targets, sources)


def train(actor, version, every=1):
    write(actor, lambda name: whole_of(name, actor.side, version, every))


def spoil(actor):
    write(actor, lambda name: poison(SHAPES[name], actor.side.dtype_of(name)))


def verify(actor, source, version, every=1):
    torch.cuda.synchronize()  # whatever `spoil` has left to do would show
    for name, shard in actor.shards.items():
        expected, _ = actor.side.cut(whole_of(name, source, version, every).to(actor.side.dtype_of(name)))
        check(shard.tensor, expected, actor.side.device_of(name), f"version {version} of {name}")


class Channel:
    """Two meshes, newly allocated and connected."""

    def __init__(self, source, given, target, taken, *, gives=shards, **options):
        self.source, self.given, self.target = source, given, target
        run(source, allocate, given)
        run(target, allocate, taken)
        self._connect(gives, **options)

    def _connect(self, gives, **options):
        self._channel = weights.connect(self.source, gives, self.target, shards, **options)

    def push(self):
        """Returns the bytes that it moved."""
        return self._channel.push().result(PATIENCE).bytes_moved

    def close(self):
        self._channel.close()

    def step(self, version, every=1, spoils=True):
        run(self.source, train, version, every)
        if spoils:
            run(self.target, spoil)
        moved = self.push()
        run(self.target, verify, self.given, version, every)
        return moved


class BareEnds(Channel):
    """The same, with a Sender or Receiver in each rank."""

    def _connect(self, gives, group=None, delta=False, loads_to=None):
        def describe(actor, is_sender):
            own = group and group.get()
            if is_sender:
                actor.end = weights.Sender(lambda: gives(actor), delta=delta, group=own)
            elif loads_to:
                actor.end = weights.Receiver(device=loads_to, group=own)
            else:
                actor.end = weights.Receiver(lambda: shards(actor), group=own)
            return actor.end.describe()

        self._receive = _load if loads_to else lambda actor: actor.end.receive().bytes_moved
        descriptions = run(self.source, describe, True) + run(self.target, describe, False)
        self._on_both(lambda actor: actor.end.connect(descriptions))

    def push(self):
        sent = self.source.all(Worker.run)(lambda actor: actor.end.send())
        moved = sum(run(self.target, self._receive))
        sent.result(PATIENCE)
        return moved

    def close(self):
        self._on_both(lambda actor: actor.end.close())

    def _on_both(self, function):
        for mesh in self.source, self.target:
            run(mesh, function)


def _load(actor):
    """Keeps the tensors that it is given, in place of its own."""
    loaded = dict(actor.end.tensors())
    actor.shards = {name: weights.Shard(loaded[name], (), ()) for name in SHAPES}
    return sum(tensor.nbytes for tensor in loaded.values())
