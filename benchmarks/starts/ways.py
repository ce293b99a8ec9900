"""The ways to start workers, and what is asked of each."""

from dataclasses import dataclass

WORKLOAD = "spawn"
WORKERS = 8
PACKAGES = ("numpy==2.2.6", "emoji==2.14.1")


@dataclass(frozen=True)
class Target:
    """This way's time is at most `share` of another's."""

    rival: str
    share: float

    def __str__(self) -> str:
        if self.share > 1:
            return f"within {self.share:g}x of {self.rival}"
        return f"{1 / self.share:g}x faster than {self.rival}"


@dataclass(frozen=True)
class Way:
    title: str
    rounds: int
    targets: tuple[Target, ...] = ()


WAYS = {
    "plain": Way("Shoal", 9),
    "environment": Way("Shoal in a cached environment", 9, (Target("plain", 1.2), Target("ray", 1 / 10))),
    "ray": Way("Ray in a cached uv runtime environment", 3),
    "torch": Way("Shoal, each worker importing torch", 1),
    "preload": Way("The same with torch preloaded", 1, (Target("torch", 1 / 3),)),
}
