"""The actor that every system runs. It imports next to nothing, so start-up time is the system's own."""

import os
import time

TYPE_CHECKING = False  # spares each worker the import of `typing`
if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    Rows = npt.NDArray[np.int64]


class Probe:
    def empty(self, token: object = None) -> None:
        """Only a compiled graph passes `token`: each of its nodes must take an input."""

    def compute(self, seconds: float) -> None:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    def refill(self, shape: tuple[int, int]) -> int:
        """Gives the rows that it holds new values, and returns their total."""
        import numpy as np

        if not hasattr(self, "rows"):
            self.rows: Rows = np.random.default_rng().integers(1 << 20, size=shape, dtype=np.int64)
        self.rows += 1
        return self.total(self.rows)

    def give(self, token: object = None) -> "Rows":
        """Only Shoal passes `token`: a batch that is mapped over is what makes the results rows."""
        return self.rows

    def pid(self) -> int:
        return os.getpid()

    def die(self) -> None:
        os.kill(os.getpid(), 9)

    def hang(self, spin: bool) -> None:
        while True:
            if not spin:
                time.sleep(1000)

    def count(self, items: list[object]) -> int:
        return len(items)

    def echo(self, items: list[object]) -> list[object]:
        return items

    def total(self, rows: "Rows") -> int:
        return int(rows.sum())

    def total_of_part(self, batch: "Rows", rank: int, size: int) -> int:
        """For systems that share the whole batch, so that each rank cuts its own view."""
        return self.total(batch[len(batch) * rank // size : len(batch) * (rank + 1) // size])
