"""An environment for each framework, which adds to the tests' own.

requirements/frameworks/NAME.txt pins all that one layer adds. Nothing else is installed, since the
frameworks' own requirements bring gigabytes of CUDA.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import shoal

ROOT = Path(__file__).parents[2]


def python_with(*names):
    """Where several layers have a package, the first one's counts."""
    inherited = [Path(shoal.__file__).parents[1], *(one for one in sys.path if one.endswith("-packages"))]
    paths = "".join(f"{path}\n" for path in [*map(_layer, names), *inherited])
    with _once(names[0], paths + sys.prefix) as (folder, is_new):
        if is_new:
            venv.create(folder, symlinks=True)
            Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "layers.pth").write_text(paths)
    return folder / "bin" / "python"


def checkout(variable):
    """Of a framework's source. Skips the test without one."""
    if not os.environ.get(variable):
        pytest.skip(f"needs a checkout in {variable}")
    return Path(os.environ[variable]).resolve()


def programs(name, *packages):
    """The folder with these conda-forge packages' programs. Skips the test if they cannot be installed."""
    with _once(name, " ".join(packages)) as (folder, is_new):
        if is_new:
            if not shutil.which("micromamba"):
                pytest.skip(f"needs micromamba, to install {', '.join(packages)}")
            create = [
                "micromamba",
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel=conda-forge",
            ]
            subprocess.run([*create, "--prefix", folder, *packages], check=True)
    return folder / "bin"


def _layer(name):
    requirements = ROOT / "requirements" / "frameworks" / f"{name}.txt"
    with _once(f"{name}-packages", requirements.read_text() + sys.version) as (folder, is_new):
        if is_new:
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            install.append("--ignore-requires-python")  # SkyRL asks for a newer one than it needs
            subprocess.run([*install, "--target", folder, "--requirement", requirements], check=True)
    return folder


@contextlib.contextmanager
def _once(name, contents):
    root = Path(os.environ.get("SHOAL_FRAMEWORKS_DIR") or ROOT / "build" / "frameworks")
    folder = root / f"{name}-{hashlib.sha256(os.fsencode(contents)).hexdigest()[:12]}"
    root.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_new := not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
        yield folder, is_new
        (folder / "done").touch()
