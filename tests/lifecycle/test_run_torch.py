import importlib.util
import signal

import pytest
from prelude import Actor, spawn, touch, wait_for

import shoal

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def test_a_process_group_works_and_the_first_cause_wins_over_peers_in_its_barrier(drive):
    @drive
    def driver(cluster):
        class Peer:
            def __init__(self):
                import torch.distributed

                torch.distributed.init_process_group()

            def total(self):
                import torch

                value = torch.tensor([shoal.context().rank + 1])
                torch.distributed.all_reduce(value)
                return value.item()

            def meet(self, trouble):
                import torch

                rank = shoal.context().rank
                if rank == 2:
                    wait_for(f"{trouble}-0")
                    wait_for(f"{trouble}-1")
                    raise KeyError("first") if trouble == "raise" else signal.raise_signal(signal.SIGKILL)
                touch(f"{trouble}-{rank}")
                torch.distributed.barrier()

            def catch_up(self):
                import torch

                torch.distributed.barrier()

        mesh = cluster.spawn(Peer, 3)()
        print(mesh.all(Peer.total)().result())
        try:
            mesh.all(Peer.meet)("raise").result()
        except KeyError as error:
            print(error)
        mesh[2].one(Peer.catch_up)().result()
        try:
            mesh.all(Peer.meet)("die").result()
        except shoal.WorkerDied as died:
            print(died.rank, died.signal)
        mesh[:2].all("__repr__")().result()

    lines = [line for line in driver.finish().splitlines() if not line.startswith("[Gloo]")]
    assert lines[-3:] == ["[6, 6, 6]", "'first'", "2 9"]
    assert "also failed in meet()" in driver.stderr
    assert "after peer[2]" in driver.stderr


def test_data_loaders_fork_in_the_driver_and_in_a_worker(drive):
    @drive
    def driver():
        def total(data):
            from torch.utils.data import DataLoader

            return sum(int(batch.sum()) for batch in DataLoader(data, batch_size=50_000, num_workers=2))

        mesh = spawn()
        import torch

        for _ in range(2):
            data = mesh.one(Actor.run)(lambda: torch.ones(4, 100_000)).result()
            pending = mesh.one(Actor.run)(total, data)
            print(total(data), pending.result())

    assert driver.finish().split() == ["400000"] * 4
    assert "shoal" not in driver.stderr
