"""The ranks that can send one version: a source in a push, its snapshot, or a member that holds it."""

from dataclasses import dataclass, field

from .target import Reply


@dataclass(eq=False)
class Feeder:
    role: str  # of its ends
    workers: list[int]
    version: int
    since: float  # when it was last asked for, or began to be waited for
    number: int = 0  # of its givers; none for a source in a push
    patience: int = 1  # as a Target's
    waiting: dict[int, Reply] = field(default_factory=dict)  # by worker, those that await an order

    def is_waiting(self) -> bool:
        return len(self.waiting) == len(self.workers)

    def tell(self, what: object) -> None:
        while self.waiting:
            self.waiting.popitem()[1](what)
