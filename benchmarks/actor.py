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

    def pid(self) -> int:
        return os.getpid()

    def die(self) -> None:
        os.kill(os.getpid(), 9)

    def hang(self, spin: bool) -> None:
        while True:
            if not spin:
                time.sleep(1000)

    def total(self, rows: "Rows") -> int:
        return int(rows.sum())

    def total_of_part(self, batch: "Rows", rank: int, size: int) -> int:
        """For systems that share the whole batch, so that each rank cuts its own view."""
        return self.total(batch[len(batch) * rank // size : len(batch) * (rank + 1) // size])
