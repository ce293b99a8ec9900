"""Programs that use Shoal, each in a process of its own."""

import contextlib
import os
import re
import subprocess
import sys
import time

import psutil


def become():
    """A program that turns into the command in its arguments."""
    os.execvp(sys.argv[1], sys.argv[1:])


class Driver:
    """A program in a process and session of its own, as a shell would start it."""

    def __init__(self, folder, arguments, prepare=None):
        self.folder = folder
        self._errors = folder / "stderr"
        variables = {"SHOAL_CONSOLE": "all", **os.environ, "DRIVER_UNDER_TEST": str(folder)}
        # Unbuffered, one print() is several writes, and a worker's line can land between them.
        variables.pop("PYTHONUNBUFFERED", None)
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
                preexec_fn=prepare,
            )

    @property
    def stderr(self):
        """Without the progress lines that a start prints on a crowded machine."""
        return re.sub(r"(?m)^shoal: starting .*\n", "", self.raw_stderr)

    @property
    def raw_stderr(self):
        return self._errors.read_text()

    def expect(self, *lines):
        """The next lines, from the driver or from any worker."""
        assert [self.read_line().rpartition(" | ")[2] for _ in lines] == list(lines), self.stderr

    def read_line(self):
        return self.process.stdout.readline().strip()

    def send(self, text="\n"):
        self.process.stdin.write(text)
        self.process.stdin.flush()

    def finish(self, code=0):
        """Waits for the end, and returns the rest of the output."""
        self.process.stdin.close()
        assert self.process.wait() == code, self.stderr
        return self.process.stdout.read()

    def processes(self):
        """The driver and all that came of it, whoever their parents are by now."""
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("DRIVER_UNDER_TEST") == str(self.folder)]

    def wait_until_nothing_is_left(self, but=()):
        while any(process.pid not in but for process in self.processes()):
            time.sleep(0.01)

    def wait_for_stderr(self, text):
        while text not in self.raw_stderr:
            assert self.process.poll() is None, self.stderr
            time.sleep(0.01)

    def wait_until_asleep(self):
        while psutil.Process(self.process.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.002)

    def end(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with self.process:
            pass
