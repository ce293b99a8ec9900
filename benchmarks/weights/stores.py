"""One rank's weights, the same for every system. A target works out by itself what it should hold."""

from collections.abc import Iterable
from typing import Any

import torch

from benchmarks.weights.models import Sizes, box_of
from benchmarks.weights.workloads import Setup

ROW_STRIDE = 64  # without deltas, a round changes one row in this many

Tensors = dict[str, torch.Tensor]


class Store:
    def __init__(self, setup: Setup, is_source: bool, rank: int = 0) -> None:
        self.setup, self.is_source, self.rank = setup, is_source, rank
        self.specs = setup.model.specs()
        parts = setup.sources if is_source else 1 if setup.are_replicas else setup.targets
        self.boxes = {
            name: box_of(shape, 0 if is_source else axis, rank % parts, parts)
            for name, (shape, axis) in self.specs.items()
        }
        values = {
            name: _random(spec.shape, seed, setup.device)[self.boxes[name].slices].clone()
            for seed, (name, spec) in enumerate(self.specs.items())
        }
        self.tensors = values if is_source else {name: torch.zeros_like(one) for name, one in values.items()}
        self._expected = values

    def change(self, step: int) -> None:
        """Flips the lowest bit of some elements: of a source's weights, or of what a target expects."""
        generator = torch.Generator().manual_seed(step)
        for name, tensor in (self.tensors if self.is_source else self._expected).items():
            bits = tensor.view(torch.int16)
            if self.setup.changed is None:
                bits[(step - self.boxes[name].offset[0]) % ROW_STRIDE :: ROW_STRIDE] ^= 1
            else:
                bits.view(-1)[_places(bits.numel(), self.setup.changed, generator)] ^= 1
        self.synchronize()

    def check(self) -> None:
        for name, tensor in self.tensors.items():
            if not torch.equal(_words(tensor), _words(self._expected[name])):
                raise ValueError(f"target {self.rank} holds the wrong values in {name}")

    def synchronize(self) -> None:
        if self.setup.device == "cuda":
            torch.cuda.synchronize()

    def dtensors(self) -> dict[str, Any]:
        """A source's tensors as FSDP holds them. Every rank of the process group must call this."""
        from torch.distributed.device_mesh import DeviceMesh

        mesh = DeviceMesh("cpu", list(range(self.setup.sources)))
        if not self.is_source:
            return {}
        return {name: as_dtensor(one, self.specs[name].shape, mesh) for name, one in self.tensors.items()}


class Flat:
    """One reused buffer, with a view for each tensor."""

    def __init__(self, shapes: Iterable[Sizes]) -> None:
        sizes = [torch.Size(shape) for shape in shapes]
        self.counts = [size.numel() for size in sizes]
        self.buffer = torch.zeros(sum(self.counts), dtype=torch.bfloat16)
        self.views = [
            part.view(size) for part, size in zip(self.buffer.split(self.counts), sizes, strict=True)
        ]

    def pack(self, tensors: Tensors) -> torch.Tensor:
        copy_all(self.views, tensors.values())
        return self.buffer

    def unpack(self, buffer: torch.Tensor, tensors: Tensors) -> None:
        copy_all((tensor.view(-1) for tensor in tensors.values()), buffer.split(self.counts))


def flat_like(tensors: Tensors) -> Flat:
    return Flat(tensor.shape for tensor in tensors.values())


def copy_all(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def as_dtensor(local: torch.Tensor, shape: Sizes, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Shard

    stride = (*shape[1:], 1)  # no tensor here has more than two axes
    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def _random(shape: Sizes, seed: int, device: str) -> torch.Tensor:
    """Random bits, drawn four elements at a time for speed, and masked so that none is a NaN."""
    words = torch.empty(torch.Size(shape).numel() // 4, dtype=torch.int64, device=device)
    words.random_(generator=torch.Generator(device).manual_seed(seed))
    return words.view(torch.int16).bitwise_and_(0x3FFF).view(torch.bfloat16).view(shape)


def _places(count: int, share: float, generator: torch.Generator) -> torch.Tensor:
    """Picks each element with that chance. Drawing the gaps is far quicker than a draw for each."""
    gaps = torch.empty(int(count * share * 1.1) + 100, dtype=torch.int64).geometric_(
        share, generator=generator
    )
    places = gaps.cumsum(0) - 1
    return places[places < count]


def _words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int64)  # compares every bit, and four elements at a time
