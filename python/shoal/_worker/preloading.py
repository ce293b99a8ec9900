"""The imports of a fork server, and what they did that would make a fork differ from a fresh worker."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import stat
import sys
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from shoal._util.variable_names import LEFTOVERS_VARIABLE, RANK_VARIABLES

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
_REMOVALS = ("os.remove", "os.rmdir")


class Preloaded:
    def __init__(self, modules: list[str]) -> None:
        self._before = dict(os.environ)
        self._read: dict[str, str] = {}  # the variables of a rank that were read, and by which import
        self._flaw = ""  # for which no worker can be a fork
        earlier = _open_files()
        for module in modules:
            if not self._flaw:
                self._import(module)
        _hand_over_folders()
        opened = {fd: target for fd, target in _open_files().items() if fd not in earlier}
        self._inputs = list(filter(_is_input_file, opened))
        if not self._flaw and any(target.startswith("socket:") for target in opened.values()):
            self._flaw = "the imports open a socket, which forks would share"
        if _may_have_temporary_files() and _exit_removes_files():
            self._flaw = self._flaw or "the imports remove files at exit, which forks would share"
        self._say_why_slow()

    def suits(self, variables: Mapping[bytes, bytes]) -> bool:
        """Whether a fork is as good as a fresh worker with these."""
        wanted = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
        return not self._flaw and all(wanted.get(name) == self._before.get(name) for name in self._read)

    def separate(self) -> None:
        """In a fork: gives it random numbers, and places in open files, of its own."""
        if numpy := sys.modules.get("numpy.random"):  # Python's own generator does this by itself
            numpy.seed()
        with contextlib.suppress(KeyError, AttributeError):
            sys.modules["torch"].default_generator.seed()
        for fd in self._inputs:
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd, os.get_inheritable(fd))
            os.close(own)

    def _import(self, module: str) -> None:
        try:
            with _noting_reads(self._read, module):
                importlib.import_module(module)
        except Exception as error:
            if not (absent := [name for name in self._read if name not in self._before]):
                from shoal._serde.failures import traceback_of

                _give_up(traceback_of(error))
            self._flaw = f"{module} cannot be imported without {absent[-1]}"
        if any(target.startswith(_GPU_DEVICES) for target in _open_files().values()):
            _give_up(f"importing {module} starts CUDA, which no fork can use. Leave it out of preload=.")
        if _has_other_threads() and _keeps_threads_at_a_fork():
            _give_up(
                f"importing {module} starts a thread, which a fork would lack. Leave it out of preload=."
            )
        _flush()

    def _say_why_slow(self) -> None:
        advice = "To start sooner, preload only the libraries that do not."
        if self._flaw:
            print(f"{self._flaw}, so each worker does its own imports. {advice}", file=sys.stderr)
        elif self._read:
            name, module = next(iter(self._read.items()))
            outcome = f"a worker with a {name} of its own does its own imports"
            print(f"importing {module} reads {name}, so {outcome}. {advice}", file=sys.stderr)
        _flush()


@contextlib.contextmanager
def _noting_reads(read: dict[str, str], module: str) -> Iterator[None]:
    """Going through all variables, as tqdm does for its own, is not a read of each."""
    kind: Any = type(os.environ)
    get, names = kind.__getitem__, kind.__iter__
    listed: list[str] = []

    def noting_get(variables: object, name: str | bytes) -> object:
        if os.fsdecode(name) in RANK_VARIABLES and not any(name is one for one in listed):
            read.setdefault(os.fsdecode(name), module)
        return get(variables, name)

    def noting_names(variables: object) -> Iterator[str]:
        found = list(names(variables))
        listed.extend(name for name in found if os.fsdecode(name) in RANK_VARIABLES)
        return iter(found)

    kind.__getitem__, kind.__iter__ = noting_get, noting_names
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = get, names


def _hand_over_folders() -> None:
    """Or the first worker to end would remove a TemporaryDirectory that all share. Its host does so now.

    Handlers in atexit stay: most, like those of logging and multiprocessing, tidy up their own process.
    """
    folders = []
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
        if (tempfile := sys.modules.get("tempfile")) and (found := finalizer.peek()):
            owner, _, _, options = found
            if isinstance(owner, tempfile.TemporaryDirectory) and options.get("delete", True):
                folders.append(os.fsencode(os.path.abspath(owner.name)) + b"\0")
    if folders:
        with contextlib.suppress(OSError), open(os.environ[LEFTOVERS_VARIABLE], "ab") as leftovers:
            leftovers.write(b"".join(folders))


def _may_have_temporary_files() -> bool:
    """tempfile makes its generator of names when it first needs one."""
    return "tempfile" in sys.modules and getattr(sys.modules["tempfile"], "_name_sequence", True) is not None


def _exit_removes_files() -> bool:
    """Tries it, in a fork that ends as a worker would. That also removes this process's."""
    heard, told = os.pipe()
    if (pid := os.fork()) == 0:
        for stream in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        news = [b"!"]

        def hear(event: str, _: object, removals: Any = _REMOVALS, write: Any = os.write) -> None:
            if event in removals and news:
                write(told, news.pop())

        sys.addaudithook(hear)
        sys.exit()
    os.close(told)
    os.waitpid(pid, 0)
    os.set_blocking(heard, False)
    with open(heard, "rb", buffering=0) as pipe:
        return bool(pipe.read(1))


def _give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    _hand_over_folders()
    os._exit(1)  # without waiting for a thread that an import has started


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        stream.flush()


def _open_files() -> dict[int, str]:
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            found[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def _is_input_file(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def _has_other_threads() -> bool:
    return len(os.listdir("/proc/self/task")) > 1


def _keeps_threads_at_a_fork() -> bool:
    """OpenBLAS ends its own for one, and starts them again when they are needed."""
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + 1  # a thread that was joined is listed for a moment more
    while _has_other_threads() and time.monotonic() < deadline:
        time.sleep(0.001)
    return _has_other_threads()
