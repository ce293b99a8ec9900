"""A worker's program: `python boot.py LABEL WORKER_ID ORIGIN`, or `python boot.py --preload MODULE...`.

Any Python 3 must be able to read this file, if only to say that it is too old.
"""

import marshal
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_HOME = os.path.dirname(os.path.dirname(_HERE))  # the folder that holds the driver's Shoal
_INSTALLED = ("site-packages", "dist-packages")
_VARIABLES = ("SHOAL_PYTHON_SETUP", "SHOAL_WORKER_SETUP", "SHOAL_RUN")
_DESCRIPTORS = range(3, 12)  # WorkerFd, in src/shoal/rpc/agent_messages.h
_DRIVERS_PATH = "SHOAL_DRIVERS_PATH"  # set where Shoal is the driver's
_BINDING = "SHOAL_NUMA_BINDING"


def _check_inheritance() -> None:
    """Before anything is opened, which could take a lost descriptor's number."""
    lost = ["variable " + name for name in _VARIABLES if name not in os.environ]
    lost += ["descriptor " + str(fd) for fd in _DESCRIPTORS if not os.path.exists("/proc/self/fd/" + str(fd))]
    if lost:
        rule = "A wrapper must pass on its variables and open descriptors."
        sys.exit("this worker was started without its " + lost[0] + ". " + rule)


def _take(variable: str) -> "dict[str, object]":
    return dict(marshal.loads(bytes.fromhex(os.environ.pop(variable))))


def _users_path(path: "list[str]", library: str) -> "tuple[list[str], list[str]]":
    """The driver's entries that are not its interpreter's: those ahead of its library, and those behind."""
    start = path.index(library) if library in path else len(path)
    own = (library, library.rpartition("/")[0] + "/python3")
    ahead, behind = (
        [entry for entry in part if not entry.startswith(own) and not entry.rstrip("/").endswith(_INSTALLED)]
        for part in (path[:start], path[start:])
    )
    return ahead, behind


def _import_from(name: str, path: "list[str]") -> None:
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.loader is None or spec.origin is None:
        sys.exit("the driver's " + name + " is not on this host")
    module = sys.modules[name] = type(sys)(name)
    vars(module).update(__spec__=spec, __file__=spec.origin, __path__=spec.submodule_search_locations)
    module.__package__ = name
    spec.loader.exec_module(module)


class _DriversCloudpickle:
    """Finds the driver's cloudpickle for an environment that has none."""

    def __init__(self, path: "list[str]") -> None:
        self._path = path

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, self._path) if name == "cloudpickle" else None


def _import_drivers_shoal(path: "list[str]") -> None:
    _import_from("shoal", [_HOME])
    sys.meta_path.append(_DriversCloudpickle(path))  # type: ignore[arg-type]


def _own_path(drivers: "list[str]") -> "list[str]":
    """This interpreter's entries, without those of the driver's that only PYTHONPATH has put there."""
    inherited = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))) & set(drivers)
    prefixes = (os.path.join(sys.prefix, ""), os.path.join(sys.base_prefix, ""))
    own = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]
    return [entry for entry in own if entry not in inherited or entry.startswith(prefixes)]


def _find_shoal(setup: "dict[str, object]") -> "list[str]":
    """Returns the driver's path, if Shoal is imported from there."""
    path, added = list(setup["path"]), list(setup["added"])  # type: ignore[call-overload]
    if not setup["is_foreign"]:
        sys.path[:] = added + path
        return []
    ahead, behind = _users_path(path, str(setup["library"]))
    sys.path[:] = dict.fromkeys(added + ahead + _own_path(path) + behind)
    if sys.implementation.cache_tag + sys.abiflags == setup["abi"]:
        _import_drivers_shoal(path)
        return list(path)
    sys.path[:] = [entry for entry in sys.path if entry != _HOME]
    _check_own_shoal(str(setup["abi"]), str(setup["version"]))
    return []


def _check_own_shoal(drivers: str, version: str) -> None:
    about = sys.executable + " is " + sys.implementation.cache_tag + " and the driver is " + drivers
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(about + ". Shoal needs Python 3.11 or later.")
    try:
        import shoal._core
    except ImportError as error:
        sys.exit(about + ", so it needs its own install of Shoal " + version + " (" + str(error) + ").")
    if shoal.__version__ != version:
        sys.exit(about + ". It has Shoal " + shoal.__version__ + ", and needs the driver's " + version + ".")


def _bind_to_numa_nodes() -> None:
    binding = os.environ.pop(_BINDING, None)
    if binding:
        from shoal._util import affinity

        affinity.bind(binding)


def _main() -> None:
    is_fork_server = sys.argv[1] == "--preload"
    if not is_fork_server:
        _check_inheritance()
    python = _take("SHOAL_PYTHON_SETUP")
    drivers_path = _find_shoal(python)
    _bind_to_numa_nodes()
    if python["is_stored"]:
        from shoal._venvs.use import hold

        hold(sys.prefix)
    from shoal._worker.server import serve

    fds = []
    if is_fork_server:
        from shoal._worker import fork_server

        fds = fork_server.run(sys.argv[2:])  # returns in each fork
        _bind_to_numa_nodes()
    if drivers_path:
        os.environ[_DRIVERS_PATH] = os.pathsep.join(drivers_path)
    label, worker_id, origin = sys.argv[1:]
    del sys.argv[1:]
    serve(int(worker_id), int(origin), label, _take("SHOAL_WORKER_SETUP"), fds)


if __name__ == "__main__":
    _main()
elif __name__ == "__mp_main__" and _DRIVERS_PATH in os.environ and "shoal" not in sys.modules:
    # multiprocessing runs a worker's program again in each fresh child, before it unpickles anything.
    _import_drivers_shoal(os.environ[_DRIVERS_PATH].split(os.pathsep))
