"""What a workload needs from a system. Each module named here has a class `Link` that gives it."""

from collections.abc import Callable
from typing import Protocol

SYSTEMS = {
    "shoal": f"{__name__}.shoal_channel",
    "gloo": f"{__name__}.gloo",
    "ray-direct": f"{__name__}.ray_direct",
    "ray-shoal": f"{__name__}.ray_shoal",
    "ray-store": f"{__name__}.ray_store",
    "memcpy": f"{__name__}.memcpy",
}
PEERS = ("gloo", "ray-direct", "ray-shoal", "ray-store")
GPU_SYSTEMS = {
    "shoal": SYSTEMS["shoal"],
    "device-copy": f"{__name__}.device_copy",
    "ipc-handles": f"{__name__}.ipc_handles",
}

Variants = dict[str, Callable[[], object]]


class Link(Protocol):
    """Sources and targets, each a `Store`, freshly started from a `Setup`."""

    def variants(self) -> Variants:
        """Ways to push, by name. Each returns once the targets hold the weights in their own tensors."""

    def change(self, step: int) -> None:
        """`Store.change` on both sides."""

    def check(self) -> None:
        """`Store.check` on the targets."""

    def close(self) -> None: ...
