"""A small run that is stuck in two ways, which `multiplied.py` makes large ones from. It ends with its input.

Two trainers wait in a collective, under deep stacks, for a third. A pool's members wait for a tool.
"""

import asyncio
import os
import sys
import threading
import time

import torch
import torch.distributed as dist

import shoal

SPANS = 8  # with its methods, about what a trainer has totals for
DEPTH = 40
QUEUED_CALLS = 64  # as many as a survey lists


def layer(depth: int, is_late: bool) -> None:
    if depth:
        layer(depth - 1, is_late)
    elif is_late:
        while True:
            time.sleep(1)
    else:
        dist.all_reduce(torch.ones(1))


class Trainer:
    def __init__(self) -> None:
        dist.init_process_group("gloo")
        for _ in range(2):
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    def forward(self) -> None:
        print("forward", flush=True)
        for span in range(SPANS):
            with shoal.span(f"part {span}"):
                time.sleep(0.02 if shoal.context().rank == 2 else 0.001)

    def step(self, hangs: bool) -> None:
        layer(DEPTH, hangs and shoal.context().rank == 2)


class Sampler:
    async def episode(self, queue: shoal.Queue[int], hangs: bool) -> None:
        await queue.put(1)
        if hangs:
            await asyncio.Event().wait()


def main() -> None:
    with shoal.start(name="large") as cluster:
        options = {"GLOO_SOCKET_IFNAME": "lo"}
        trainer = cluster.spawn(Trainer, 3, preload=["torch"], threads=1, env=options)()
        sampler = cluster.spawn(Sampler, 1, preload=["torch"], threads=1, env=options)().pool(limit=1)
        queue: shoal.Queue[int] = cluster.queue("episodes")
        for _ in range(3):
            trainer.all(Trainer.forward)().result()
            trainer.all(Trainer.step)(False).result()
            sampler.call(Sampler.episode)(queue, False).result()
        futures: list[object] = [trainer.all(Trainer.step)(True) for _ in range(QUEUED_CALLS)]
        futures += [sampler.call(Sampler.episode)(queue, True) for _ in range(2)]
        print("stuck", flush=True)
        sys.stdin.read()
        os._exit(0)  # a stop would wait for the ranks that hang


if __name__ == "__main__":
    main()
