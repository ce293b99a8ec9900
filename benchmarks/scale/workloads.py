"""The sizes, the figures of each, and their targets."""

from pathlib import Path

RANKS_PER_HOST = 8
LARGE_ARGUMENT = 128 * 1024
STEADY_STEPS = 10
OPEN_FILES = 1024  # the driver's limit, soft and hard, and so its agent's
SIMULATED_HOSTS, REAL_HOSTS = (48, 320, 1280), (48,)

BUILD = Path(__file__).parents[2] / "build" / "scale"
WORKER, NO_RESERVING = (
    BUILD / "benchmarks" / "scale" / name for name in ("simulated-worker", "libno-reserving.so")
)

FIGURES = {
    "nothing": "A call that returns None: driver's CPU, µs",
    "same": "The same float from each rank, µs",
    "own": "A distinct float from each, µs",
    "figures": "A distinct dict of two floats from each, µs",
    "take": "An argument of 128 KiB, µs",
    "steady cpu": "Each rank is called, and prints a line, once a second: its agent's CPU, % of a core",
    "steady bytes": "What that agent receives meanwhile, KB/s",
    "files": "Most open files: driver",
    "agent's files": "Most open files: its agent",
    "join cpu": "Hosts join: driver's CPU, s",
    "join": "Hosts join: in all, s",
    "spawn cpu": "Spawn: driver's CPU, s",
    "spawn": "Spawn: until ready, s",
    "restart cpu": "Restart: driver's CPU, s",
    "restart host": "Restart: CPU on the driver's host, s",
    "restart": "Restart: until ready, s",
    "status host": "`shoal status`: CPU on the driver's host, s",
    "status": "`shoal status`: in all, s",
    "doctor host": "`shoal doctor`: CPU on the driver's host, s",
    "doctor": "`shoal doctor`: in all, s",
    "loss": "A host with children is killed: until the call fails, s",
    "recovery cpu": "Its ranks move to a spare: driver's CPU, s",
    "recovery": "Its ranks move to a spare: until all answer, s",
    "stop cpu": "Stop: driver's CPU, s",
    "stop": "Stop: in all, s",
}
CALLS = ("nothing", "same", "own", "figures", "take")
MOST_DISAGREEMENT = 0.25  # between simulated and real hosts, in the driver's CPU for a call


def targets_at(hosts: int) -> dict[str, float]:
    distinct = 1000 + 0.2 * hosts * RANKS_PER_HOST
    calls = {"nothing": 1000, "same": 1000, "own": distinct, "figures": distinct, "take": 1000}
    return calls | {"files": OPEN_FILES, "agent's files": OPEN_FILES, "restart cpu": 3, "doctor": 3}


def host_names(hosts: int) -> list[str]:
    """With a spare at the end."""
    return [f"n{number:04}" for number in range(1, hosts + 2)]
