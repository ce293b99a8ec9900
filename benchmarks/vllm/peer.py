"""Gather and broadcast, tuned: each byte crosses to the server's host once."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from vllm_requests import ask

PORT = 29600


def _pair(trainer: str, own: str, rank: int) -> dist.ProcessGroupGloo:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=own)]
    return dist.ProcessGroupGloo(dist.TCPStore(trainer, PORT, 2, rank == 0), rank, 2, options)


class Worker:
    """The first worker receives, and passes on to the others."""

    def received(self) -> int:
        """The bytes of Shoal's last push."""
        (target,) = self._shoal_targets.values()
        return target.bytes_moved

    def peer_join(self, trainer: str) -> None:
        self.peer = _pair(trainer, os.environ["VLLM_HOST_IP"], 1) if self.rank == 0 else None

    def peer_load(self, buckets: list[dict[str, list[int]]]) -> None:
        from vllm.distributed import get_world_group

        def tensors():
            for bucket in buckets:
                sizes = [torch.Size(shape).numel() for shape in bucket.values()]
                flat = torch.empty(sum(sizes), dtype=torch.bfloat16)
                if self.peer:
                    self.peer.broadcast(flat, 0).wait()
                dist.broadcast(flat, 0, get_world_group().cpu_group)
                for (name, shape), part in zip(bucket.items(), flat.split(sizes), strict=True):
                    yield name, part.view(shape)

        self.get_model().load_weights(tensors())


class Trainer:
    def __init__(self, model: torch.nn.Module, url: str) -> None:
        self._url, self._elsewhere = url, ThreadPoolExecutor()
        layers = itertools.groupby(model.named_parameters(), lambda pair: pair[0].split(".")[:3])
        self._buckets = [dict(pairs) for _, pairs in layers]
        if dist.get_rank() == 0:
            address = os.environ["MASTER_ADDR"]
            joined = self._elsewhere.submit(self._call, "peer_join", address)
            self._group = _pair(address, address, 0)
            joined.result()

    @torch.no_grad()
    def push(self) -> None:
        """The next layer is gathered, on the first rank only, while the last is on its way."""
        is_first, sent = dist.get_rank() == 0, None
        if is_first:
            ask(self._url, "/pause?mode=keep", {})
            shapes = [{name: list(one.shape) for name, one in bucket.items()} for bucket in self._buckets]
            loaded = self._elsewhere.submit(self._call, "peer_load", shapes)
        for bucket in self._buckets:
            shards = [one.to_local().bfloat16().flatten() for one in bucket.values()]
            own = torch.cat(shards)
            by_rank = own.new_empty(dist.get_world_size(), len(own)) if is_first else None
            dist.gather(own, list(by_rank) if is_first else None)
            if is_first:
                flat = torch.cat([one.flatten() for one in by_rank.split(list(map(len, shards)), 1)])
                if sent:
                    sent.wait()
                sent = self._group.broadcast(flat, 0)
        if is_first:
            loaded.result()
            ask(self._url, "/resume", {})
        dist.barrier()

    def _call(self, method: str, *args: object) -> None:
        ask(self._url, "/collective_rpc", {"method": method, "args": args})
