"""What `train` returns, and how a return is printed."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    returns: list[float]  # of the final evaluation's episodes
    policy: Path  # the folder to give to `Policy.load`
    algo: str  # whose policy that is: "bc" also if IQL played no better than the baseline

    @property
    def mean_return(self) -> float:
        return sum(self.returns) / len(self.returns)


def printed(mean_return: float) -> str:
    """With a second decimal where it may be a rate of success."""
    return f"{mean_return:.{2 if abs(mean_return) <= 1 else 1}f}"
