"""Runs Ray's worker script with Shoal inside: `launch.py PARENT_FILES... default_worker.py ARGUMENTS...`.

This is run by its path, since the job's Python may be one in which Shoal is not installed.
"""

import os
import sys


def load(name: str) -> object:
    """One of this package's modules, or None if this Python cannot have it."""
    import importlib.util

    try:
        if importlib.util.find_spec("shoal") is None:
            package = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
            spec = importlib.util.spec_from_file_location("shoal", os.path.join(package, "__init__.py"))
            assert spec is not None
            assert spec.loader is not None
            sys.modules["shoal"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["shoal"])
        return importlib.import_module(f"shoal._apps.watch.{name}")
    except ImportError as error:
        print(
            f"shoal: this {name} is not watched: {sys.executable} cannot load Shoal: {error}", file=sys.stderr
        )
        return None


def _main() -> None:
    files, sys.argv[:] = sys.argv[1:5], sys.argv[5:]
    script = sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):  # an older Python must get as far as its message
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    if worker := load("worker"):
        worker.install(*files)  # type: ignore[attr-defined]
    with open(script, "rb") as file:
        code = compile(file.read(), script, "exec")
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = script
    exec(code, vars(main))


if __name__ == "__main__":
    _main()
