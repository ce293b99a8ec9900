"""A new CUDA IPC handle for each tensor in each round, as colocated trainers commonly send them."""

import pickle

from torch.multiprocessing.reductions import reduce_tensor

from benchmarks.weights.stores import Store, copy_all
from benchmarks.weights.systems import Variants
from benchmarks.weights.systems.meshes import TwoMeshes
from benchmarks.weights.workloads import Setup


class Rank(Store):
    def give(self) -> bytes:
        """As bytes, so that Shoal only carries them. On CPU they hold the values, not handles."""
        return pickle.dumps([reduce_tensor(tensor) for tensor in self.tensors.values()])

    def take(self, handles: bytes) -> None:
        # All stay open together, so an allocation that holds several tensors is opened only once.
        sources = [rebuild(*arguments) for rebuild, arguments in pickle.loads(handles)]
        copy_all(self.tensors.values(), sources)
        self.synchronize()


class Link(TwoMeshes):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, Rank)

    def variants(self) -> Variants:
        give, take = self._source.one(Rank.give), self._target.one(Rank.take)
        return {"": lambda: take(give().result()).result()}
