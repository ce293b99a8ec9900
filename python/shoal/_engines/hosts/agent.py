"""A host's agent, which is the child of the driver or of a host daemon."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

from shoal import _core
from shoal._errors import Error
from shoal._observe.records.run_folder import RunFolder
from shoal._runtime import PACKAGE
from shoal._util.variable_names import marks_of
from shoal._worker import stacks

_STALL_REPORTER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from shoal._observe.doctor import stall; stall.print_report(sys.argv[1])"
)


def _memory_limit() -> int:
    text = os.environ.get("SHOAL_SHARED_MEMORY_MIB") or str(2**20)
    if not text.isdecimal():
        raise ValueError(f"SHOAL_SHARED_MEMORY_MIB must be a whole number, not {text!r}")
    return min(int(text), 2**20) * 2**20


def _folds_output() -> bool:
    mode = os.environ.get("SHOAL_CONSOLE") or "folded"
    if mode not in ("folded", "all"):
        raise ValueError(f"SHOAL_CONSOLE must be 'folded' or 'all', not {mode!r}")
    return mode == "folded"


class AgentProcess:
    def __init__(self, run: str, host: int) -> None:
        self._marks = marks_of(run, host)
        program = os.path.join(PACKAGE, "shoal-agent")
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                # In a session of its own, so that Ctrl-C reaches the driver alone.
                self._agent = subprocess.Popen(
                    [program, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                self._socket.close()
                raise Error(f"could not start Shoal's agent: {error}") from None
        self.pid = self._agent.pid

    def take_socket(self) -> int:
        """The agent ends when it is closed."""
        return self._socket.detach()

    def close(self) -> None:
        self._socket.close()
        if self._agent.wait() < 0:
            self._end_orphans()

    def _end_orphans(self) -> None:
        """A killed agent takes its workers along, but not what they started."""
        ended: set[int] = set()
        while orphans := set(filter(self._is_of_run, _process_ids())) - ended:
            for pid in orphans:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            ended |= orphans

    def _is_of_run(self, pid: int) -> bool:
        # Either mark can be lost: the session to setsid(), and the variable to a new process title.
        try:
            if os.getsid(pid) == self._agent.pid:
                return True
            with open(f"/proc/{pid}/environ", "rb") as variables:
                has = dict(os.fsdecode(entry).partition("=")[::2] for entry in variables.read().split(b"\0"))
            return all(has.get(name) == value for name, value in self._marks.items())
        except OSError:
            return False


class OwnAgent(AgentProcess):
    """The driver's."""

    def __init__(self, folder: RunFolder, host: str, stall_after: float | None, grace: float) -> None:
        path = [os.path.abspath(entry) for entry in sys.path]
        words = [sys.executable, "-P", "-c", _STALL_REPORTER, folder.path, *path]
        reporter = list(map(os.fsencode, words)), [b"=".join(pair) for pair in os.environb.items()], b"/"
        self.settings: _core.Settings = {
            "memory_limit": _memory_limit(),
            "grace_ns": round(grace * 1e9),
            "stall_ns": round((stall_after or 0) * 1e9),
            "stall_reporter": reporter,
            "fold_output": _folds_output(),
        }
        super().__init__(folder.run, 0)
        stack_file = os.dup(stacks.serve_in_driver())
        places = os.fsencode(folder.path), os.fsencode(PACKAGE)
        self.driver = _core.Driver(self.take_socket(), stack_file, host, *places, self.settings)

    def close(self) -> None:
        self.driver.close()
        super().close()


def _process_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
