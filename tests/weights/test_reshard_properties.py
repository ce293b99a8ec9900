"""Whatever the layouts, a push equals gathering each tensor whole, casting it with torch, and slicing it."""

import itertools
import random

import pytest
import torch
from local_ends import join, push
from tensor_values import poison

from shoal import weights
from shoal.weights import Receiver, Sender, Shard
from shoal.weights._transport import native

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
OTHERS = [torch.int64, torch.uint8, torch.float64, torch.float8_e4m3fn, torch.complex128, torch.bool]


def bits(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


def random_values(rng, shape, dtype):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    return values > 0 if dtype is torch.bool else (values.abs() * 20).to(dtype)


def random_view(rng, shape, dtype):
    """Of memory with its axes in any order, and with gaps."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    memory = poison([shape[axis] * steps[axis] for axis in order], dtype)
    view = memory.permute([order.index(axis) for axis in range(len(shape))])
    return view[tuple(slice(None, None, step) for step in steps)]


def random_grid(rng, shape):
    cuts = [
        [0, *sorted(rng.randint(0, size) for _ in range(rng.choice([0, 0, 1, 2]))), size] for size in shape
    ]
    return [tuple(itertools.starmap(slice, box)) for box in itertools.product(*map(itertools.pairwise, cuts))]


def shard_at(rng, box, shape, dtype):
    return Shard(
        random_view(rng, [cut.stop - cut.start for cut in box], dtype), shape, [cut.start for cut in box]
    )


def box_of(shard):
    return tuple(
        slice(start, start + size) for start, size in zip(shard.offset, shard.tensor.shape, strict=True)
    )


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("seed", range(60))
def test_a_push_equals_gather_and_slice(seed, hosts, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(native, "ring_bytes", rng.choice([0, 1024, 2048, 16384]))
    sources, targets = ([{} for _ in range(rng.randint(1, 4))] for _ in range(2))
    wholes = {}
    for name in map(str, range(rng.randint(1, 6))):
        shape = [rng.choice([0, 1, 2, 5, 5, 17, 17]) for _ in range(rng.randint(0, 3))]
        given, wanted = rng.choices(FLOATS, k=2) if rng.random() < 0.7 else [rng.choice(OTHERS)] * 2
        wholes[name] = random_values(rng, shape, given)
        for box in random_grid(rng, shape):
            for source in rng.sample(sources, rng.randint(1, len(sources))):
                source.setdefault(name, []).append(shard_at(rng, box, shape, given))
        for target in targets:
            if boxes := [box for box in random_grid(rng, shape) if rng.random() < 0.7]:
                target[name] = [shard_at(rng, box, shape, wanted) for box in boxes]
    replica = {
        name: [shard_at(rng, box_of(shard), shard.shape, shard.tensor.dtype) for shard in shards]
        for name, shards in targets[0].items()
    }
    targets.append(replica)
    for source in rng.sample(sources, rng.randint(0, len(sources))):
        weights.share(dict(enumerate(shard.tensor for shards in source.values() for shard in shards)))

    delta = rng.random() < 0.5
    ends = join(*(Sender(source, delta=delta) for source in sources), *map(Receiver, targets))
    for version in (1, 2, 3):
        for name, whole in wholes.items():
            changed = torch.rand(whole.shape, generator=torch.Generator().manual_seed(seed)) < rng.choice(
                [0.05, 1]
            )
            wholes[name] = torch.where(changed, random_values(rng, whole.shape, whole.dtype), whole)
        for source in sources:
            for name, shards in source.items():
                for shard in shards:
                    shard.tensor.copy_(wholes[name][box_of(shard)])
        if hosts > 1 and version < 3:  # the last push uses the connections that are there
            join(*ends, hosts=[rng.randrange(hosts) for _ in ends])
        assert {report.version for report in push(*ends)} == {version}
        for target in targets:
            for name, shards in target.items():
                for shard in shards:
                    assert bits(shard.tensor) == bits(wholes[name][box_of(shard)].to(shard.tensor.dtype))


@pytest.mark.parametrize(("given", "wanted"), list(itertools.permutations(FLOATS, 2)))
def test_casts_match_torch_bit_for_bit(given, wanted):
    halves = torch.arange(1 << 16, dtype=torch.int32)
    if given is torch.float32:
        # Every high half, with the low halves at and around each tie of either narrower type.
        ties = [
            tie + near for tie in (0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000, 0xF000) for near in (-1, 0, 1)
        ]
        source = ((halves[:, None] << 16) + torch.tensor(ties, dtype=torch.int32)).view(given)
    else:
        source = halves.to(torch.int16).view(given)
    target = torch.full(source.shape, 0.3, dtype=wanted)  # not the poison, which is a NaN as some sources are
    push(*join(Sender({"w": source}), Receiver({"w": target})))
    expected, is_number = source.to(wanted), ~source.isnan()
    assert torch.equal(target.isnan(), ~is_number)
    assert torch.equal(target[is_number].view(torch.uint8), expected[is_number].view(torch.uint8))
