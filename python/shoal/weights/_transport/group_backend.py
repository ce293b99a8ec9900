"""Makes, uses and aborts torch's process groups. Any call here but `backend_of` may block."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from shoal._errors import WaitTimeout
from shoal._net import torch_groups
from shoal._util import timeouts

dist: Any = torch.distributed

Operation = tuple[Callable[..., Any], torch.Tensor, int]  # a group's send or recv, a message and a rank

NO_TIMEOUT = timedelta(days=7)  # the core notices a lost end, and a slow one is waited for

_SHARE_OF_TIMEOUT = 0.9  # so as to give up before torch's watchdog does
_POLL_SECONDS = 20e-6, 0.01  # at first, and at most
_UNUSED_TAG = 0x5A0A1


def backend_of(group: Any) -> tuple[str, Any]:
    """With its name. The group's own does not say: it is "undefined" if torch chose the backends."""
    backends = {device.type: group._get_backend(device) for device in group._device_types}
    if "cuda" in backends and "nccl" in backends["cuda"].name():
        return "nccl", backends["cuda"]
    return backends["cpu"].name(), backends["cpu"]


def new_group(name: str, store: Any, key: str, rank: int, size: int, address: str) -> Any:
    store = dist.PrefixStore(key, store)
    if name == "gloo":
        backend = torch_groups.gloo_backend(store, rank, size, address, timeouts.GROUP_FORMING)
    else:
        with _no_watchdog():
            backend = torch_groups.nccl_backend(store, rank, size, key, NO_TIMEOUT.total_seconds())
    return torch_groups.group_around(backend, name, store, ["cpu" if name == "gloo" else "cuda"])


def start(group: Any, operations: Sequence[Operation]) -> list[Any]:
    """Gives torch's Work for each, or for all. NCCL runs them side by side only as one batch."""
    device = operations[0][1].device
    is_batch = backend_of(group)[0] == "nccl"
    if is_batch:
        group._start_coalescing(device)
    works = [operation([message], rank, 0) for operation, message, rank in operations]
    return [group._end_coalescing(device)] if is_batch else works


def wait(group: Any, works: Sequence[Any], is_own: bool) -> None:
    """Returns when they have succeeded, or raises.

    NCCL's wait() only orders streams. In a user's group it leaves a failure to torch's watchdog, which ends
    the process.
    """
    name, backend = backend_of(group)
    began = time.monotonic()
    for work in works:
        while name == "nccl" and not work.is_completed():
            patience = _SHARE_OF_TIMEOUT * backend.options._timeout.total_seconds()
            if (waited := time.monotonic() - began) > patience:
                raise WaitTimeout(
                    f"waited {patience:g} s for the other ends of the NCCL group, and aborted it. "
                    "Look for their errors, and form a new group."
                )
            time.sleep(min(_POLL_SECONDS[0] + waited / 50, _POLL_SECONDS[1]))
        work.wait(*[NO_TIMEOUT] * (is_own and name == "gloo"))  # raises if it completed by failing


def abort(group: Any) -> None:
    """Whatever waits on it then fails."""
    if backend_of(group)[0] != "gloo":
        with contextlib.suppress(RuntimeError):
            group.abort()
        return
    # Gloo's abort() does nothing, but a time-out closes all of a group's connections.
    for rank in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _no_watchdog() -> Iterator[None]:
    """It would end this process when a peer's connection breaks. A group reads this as it is made."""
    variable = "TORCH_NCCL_BLOCKING_WAIT"
    before, os.environ[variable] = os.environ.get(variable), "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = before
