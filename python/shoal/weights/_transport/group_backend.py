"""Where a process group's messages lie, and how to wait for them."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from shoal._errors import WaitTimeout

Start = Callable[[], list[Any]]  # starts operations, and gives torch's Work for each

_SHARE_OF_TIMEOUT = 0.9  # so as to give up before torch's watchdog does
_POLL_SECONDS = 50e-6, 0.01  # at first, and at most


def device_of(group: Any) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if _nccl_of(group) else torch.device("cpu")


def runner_of(group: Any) -> Callable[[Start], None]:
    """A function that starts operations, and returns when they have succeeded or raises."""
    nccl = _nccl_of(group)
    return functools.partial(_run_on_nccl, group, nccl) if nccl else _run


def _nccl_of(group: Any) -> Any:
    """The group's own name does not say: it is "undefined" if torch chose the backends."""
    cuda = torch.device("cuda")
    backend = group._get_backend(cuda) if cuda in group._device_types else None
    return backend if backend and "nccl" in backend.name() else None


def _run(start: Start) -> None:
    for work in start():
        work.wait()


def _run_on_nccl(group: Any, nccl: Any, start: Start) -> None:
    """NCCL's wait() only orders streams, and leaves a failure to torch's watchdog, which ends the process.

    TORCH_NCCL_ASYNC_ERROR_HANDLING=2 is no cure. The group's other users would then get garbage with no
    error, and the heartbeat monitor would still end the process minutes later.
    """
    patience = _SHARE_OF_TIMEOUT * nccl.options._timeout.total_seconds()
    began = time.monotonic()
    works = start()
    try:
        for work in works:
            while not work.is_completed():
                if (waited := time.monotonic() - began) > patience:
                    raise WaitTimeout(
                        f"waited {patience:g} s for the other ends of the NCCL group, and aborted it. "
                        "Look for their errors, and form a new group."
                    )
                time.sleep(min(_POLL_SECONDS[0] + waited / 50, _POLL_SECONDS[1]))
            work.wait()  # raises if it completed by failing
    except BaseException:
        group.abort()
        raise
