"""An environment for each framework, which adds to the tests' own.

requirements/frameworks/NAME.txt pins all that it adds. Nothing else is installed, since the frameworks' own
requirements bring gigabytes of CUDA.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import shoal

ROOT = Path(__file__).parents[2]


def python_with(name):
    requirements = ROOT / "requirements" / "frameworks" / f"{name}.txt"
    key = hashlib.sha256(requirements.read_bytes() + os.fsencode(sys.prefix)).hexdigest()[:12]
    folder = Path(os.environ.get("SHOAL_FRAMEWORKS_DIR") or ROOT / "build" / "frameworks", f"{name}-{key}")
    python = folder / "bin" / "python"
    if not (folder / "done").exists():
        venv.create(folder, clear=True, symlinks=True)
        install = ["install", "--quiet", "--no-deps", "--requirement", requirements]
        subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
        inherited = [
            Path(shoal.__file__).parents[1],
            *(entry for entry in sys.path if entry.endswith("-packages")),
        ]
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (packages / "inherited.pth").write_text("".join(f"{entry}\n" for entry in inherited))
        (folder / "done").touch()
    return python
