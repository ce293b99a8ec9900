"""What a real worker runs. simulated_worker.cpp gives the same answers."""

import fcntl
import os


class Rank:
    def __init__(self) -> None:
        self._rank = int(os.environ["RANK"])

    def nothing(self) -> None:
        pass

    def same(self) -> float:
        return 0.5

    def own(self) -> float:
        return self._rank + 0.5

    def figures(self) -> dict[str, float]:
        return {"loss": self._rank + 0.5, "norm": 0.5}

    def take(self, data: bytes) -> bool:
        return bool(data)

    def talk(self) -> None:
        print("The step is done, and its batch has been handed on.", flush=True)

    def hang(self) -> None:
        """Until the driver lets go of the lock. One rank seems to be what the others wait for."""
        with open(os.environ["HANG_LOCK"]) as lock:
            (read_shard if self._rank == int(os.environ["STRAGGLER"]) else all_reduce)(lock.fileno())


def read_shard(lock: int) -> None:
    fcntl.flock(lock, fcntl.LOCK_SH)


def all_reduce(lock: int) -> None:
    fcntl.flock(lock, fcntl.LOCK_SH)
