"""An srun that starts a host daemon on each of some nodes, and that lives only until they have joined.

srun answers SIGTERM by killing its tasks at once, and before SLURM 26.05 nothing can stop that. A preemption
would then leave the workers no time. A step goes on without its srun, and host daemons end with their driver.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from shoal._errors import Error
from shoal._util import timeouts

from ..hosts.registry import daemon_command
from .notation import node_names

_OPTIONS = (
    "--job-name=shoal",
    "--ntasks-per-node=1",
    "--overlap",
    "--whole",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--input=all",
    "--label",
)

# PR_SET_PDEATHSIG follows the starting thread, which waits for as long as srun lives.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9)); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.argv[2], sys.argv[2:])"
)
_SHOWN_LINES = 40


class Step:
    def __init__(
        self, nodes: Sequence[str], options: Sequence[str], variables: Mapping[str, str], join_config: bytes
    ) -> None:
        self.nodes = nodes
        if not (srun := shutil.which("srun")):
            raise Error('srun is not on PATH. To use only this host, call shoal.start(engine="local").')
        shape = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
        guard = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid())]
        self._output = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        # In a session of its own, so that Ctrl-C reaches the driver alone.
        self._srun = subprocess.Popen(
            [*guard, srun, *shape, *_OPTIONS, *options, *daemon_command()],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
        )
        assert self._srun.stdin
        with contextlib.suppress(BrokenPipeError), self._srun.stdin:
            self._srun.stdin.write(join_config)

    def failed(self) -> list[str]:
        """The nodes whose host daemons are known to have ended, or never to start."""
        has_ended = self._srun.poll() is not None
        named = re.findall(r"(?m)^srun: error: (\S+): tasks? [0-9,-]+: ", self._text())
        return [node for nodes in named for node in node_names(nodes)] or (list(self.nodes) * has_ended)

    def said(self, nodes: Sequence[str]) -> list[str]:
        """The last lines from these nodes, and from srun itself."""
        lines = []
        for line in self._text().splitlines():
            task, _, text = line.lstrip().partition(": ")
            if not task.isdecimal() or int(task) >= len(self.nodes):
                lines.append(f"  {line}")
            elif (node := self.nodes[int(task)]) in nodes:
                lines.append(f"  {node} | {text}")
        return lines[-_SHOWN_LINES:]

    def abort(self) -> None:
        """Has srun kill the host daemons, and pass on what they have printed."""
        self._srun.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._srun.wait(timeouts.SRUN_ENDING)

    def detach(self) -> None:
        if self._srun.returncode is None:
            # The whole group, since srun has a child that cancels the step if srun dies alone.
            os.killpg(self._srun.pid, signal.SIGKILL)
            self._srun.wait()
        self._output.close()

    def _text(self) -> str:
        file = self._output.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")
