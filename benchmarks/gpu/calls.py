"""A worker calls another with a tensor on the device, and waits until that has its own copy."""

from time import perf_counter

import torch

import shoal
from benchmarks.gpu.workloads import CALL_KIB
from benchmarks.timing import median_of

SAMPLED = 64  # elements that each call checks


class Peer:
    def sample(self, tensor: torch.Tensor) -> list[int]:
        return tensor[:: len(tensor) // SAMPLED].tolist()

    def time_calls(self, other: "shoal.Mesh[Peer]", kib: int, device: str) -> float:
        tensor, call = torch.arange(kib << 8, dtype=torch.int32, device=device), other.one(Peer.sample)

        def one_round() -> float:
            expected = self.sample(tensor.add_(1))
            began = perf_counter()
            seen = call(tensor).result()
            seconds = perf_counter() - began
            if seen != expected:
                raise ValueError(f"a tensor of {kib} KiB arrived with the wrong values")
            return seconds

        return median_of(one_round)


def measure(device: str) -> list[float]:
    with shoal.start() as cluster:
        pair = cluster.spawn(Peer, 2)()
        return [pair[0].one(Peer.time_calls)(pair[1], kib, device).result() * 1e3 for kib in CALL_KIB]
