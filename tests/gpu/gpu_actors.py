"""Actors for the GPU tests, and a stand-in for CUDA that lets all but CUDA itself be tested anywhere."""

import os

import torch

from shoal import _arrays, _cuda, weights


class Model:
    def __init__(self, device):
        self.device = device
        if device == "cpu":
            stand_in_for_cuda()

    @torch.inference_mode()
    def load(self, value, dtype=torch.float32, size=600):
        embedding = torch.full((size, size), value, dtype=dtype, device=self.device)
        self.tensors = {"embed": embedding, "head": embedding, "bias": torch.full_like(embedding[0], value)}

    def whole(self):
        return self.tensors

    def rows(self, rank=None):
        """The rank's half by columns, held transposed."""
        size, rank = len(self.tensors["bias"]), int(os.environ["RANK"])
        half = self.tensors["embed"][: size // 2].T
        return {
            "embed": weights.Shard(half, (size, size), (0, rank * size // 2)),
            "bias": self.tensors["bias"],
        }

    def run(self, function, *args):
        return function(self, *args)


def stand_in_for_cuda():
    """Every tensor counts as on a GPU, and its handle is that of torch's own shared memory."""

    def export(tensor):
        file, size = tensor.untyped_storage().share_memory_()._share_fd_cpu_()
        return _cuda.Handle(
            "stand-in", f"/proc/{os.getpid()}/fd/{file}".encode(), size, os.fstat(file).st_ino
        )

    def open_storage(handle):
        if os.environ.get("OUT_OF_REACH") or not os.path.exists(handle.allocation):
            raise RuntimeError("no peer access")
        return torch.UntypedStorage.from_file(handle.allocation.decode(), True, handle.size)

    _cuda.is_on_gpu = torch.is_tensor
    _arrays.in_host_memory = lambda array: array.clone() if torch.is_tensor(array) else array
    _cuda.export, _cuda.open_storage = export, open_storage
    _cuda.synchronize = lambda tensors: None
    _cuda.frees_so_far = lambda device: 0
