"""Builds Shoal with this interpreter's own packages, and runs the GPU tests or benchmark within a time limit.

It needs no network, and installs only into its build folder. `make test-gpu` and `make bench-gpu` call it.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--upgrade"]
GRACE_SECONDS = 20  # to print a summary, once the time is up

# By their names on PyPI.
TO_BUILD = ["pip", "scikit-build-core", "nanobind", "cloudpickle", "numpy", "psutil"]
TO_TEST = ["pytest", "pytest-timeout", "pytest-xdist"]
FOR_RECIPES = [
    "transformers",
    "accelerate",
    "peft",
    "gymnasium",
    "matplotlib",
    "safetensors",
    "tensorboard",
    "webencodings",
]

SLOW_IMPORTS = [
    "transformers.models.llama.modeling_llama",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "matplotlib.pyplot",
    "peft",
]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("job", choices=["test", "bench"], help="other arguments go to pytest, or to the benchmark")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries out the code")
    add("--build", type=Path, default=ROOT / "build/gpu")
    add("--wheels", type=Path, default=ROOT / "build/wheels")
    add("--results", type=Path, default=ROOT / "build/gpu")
    add("--seconds", type=float, default=540, help="for all of it, the build included")
    return parser.parse_known_args()


def main() -> int:
    began = time.monotonic()
    arguments, rest = parse_arguments()
    build, results = arguments.build.resolve(), arguments.results.resolve()
    if arguments.device == "cuda" and (why := why_no_gpu()):
        if shutil.which("nvidia-smi") and Path("/dev/nvidiactl").exists():
            sys.exit(f"This machine has a GPU, but {why}. Name another interpreter with PYTHON=.")
        what = {"test": "tests", "bench": "benchmarks"}[arguments.job]
        say(f"Skipped the {what} of calls, pushes and recipes on a GPU: {why}.")
        say("DEVICE=cpu tries out their code without one.")
        return 0

    use_folders(build)
    add_wheels(arguments.wheels, build / "extras")
    if missing := missing_tools() + lacking(["torch", *TO_BUILD, *TO_TEST * (arguments.job == "test")]):
        sys.exit(f"Cannot start. {advice(missing, arguments.wheels)}")
    if missing := lacking(FOR_RECIPES):
        say(f"Recipes will fail, but the rest goes on. {advice(missing, arguments.wheels)}")

    with warming_up():
        install_shoal(build)
    say(f"Built in {time.monotonic() - began:.0f} s.")

    results.mkdir(parents=True, exist_ok=True)
    command = (test_command if arguments.job == "test" else bench_command)(arguments.device, results)
    status = run_until(began + arguments.seconds, [sys.executable, "-m", *command, *rest])
    say(f"Took {time.monotonic() - began:.0f} s. The results are in {results}.")
    if missing:
        say(advice(missing, arguments.wheels))
    return status


def say(text: str) -> None:
    print(text, flush=True)


def why_no_gpu() -> str:
    if importlib.util.find_spec("torch") is None:
        return f"{sys.executable} has no torch"
    import torch

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU"
    say(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {torch.cuda.device_count()} GPU(s).")
    return ""


def use_folders(build: Path) -> None:
    folders = [str(build / "site"), str(build / "extras")]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # where pip puts cmake and ninja
    os.environ |= {"PYTHONUNBUFFERED": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    os.environ["PIP_ROOT_USER_ACTION"] = "ignore"
    # Hundreds of processes import torch. On a read-only image with no bytecode, each would compile it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        os.environ["PYTHONPYCACHEPREFIX"] = str(build / "bytecode")


def lacking(packages: list[str]) -> list[str]:
    importlib.invalidate_caches()
    return [name for name in packages if not any(importlib.metadata.distributions(name=name))]


def add_wheels(wheels: Path, target: Path) -> None:
    if needed := [wheel for wheel in sorted(wheels.glob("*.whl")) if lacking([wheel.name.split("-")[0]])]:
        say(f"Using {', '.join(wheel.name for wheel in needed)}.")
        subprocess.run([*PIP_INSTALL, "--target", target, *needed], check=True)


def missing_tools() -> list[str]:
    compiler = os.environ.get("CXX", "c++").split()[0]
    headers = Path(sysconfig.get_path("include"), "Python.h")
    missing = [tool for tool in (compiler, "cmake", "ninja") if not shutil.which(tool)]
    return missing + [str(headers)] * (not headers.exists())


def advice(missing: list[str], wheels: Path) -> str:
    listed = (ROOT / "requirements/gpu.txt").read_text().splitlines()
    text = f"{sys.executable} lacks {', '.join(missing)}."
    if portable := [name for name in missing if name in listed]:
        text += (
            f" For {', '.join(portable)}: run `make gpu-wheels` where there is a network, and bring {wheels}."
        )
    return text


@contextlib.contextmanager
def warming_up():
    """Reads the large libraries from a cold disk meanwhile, so that no test's time limit pays for that."""
    command = [sys.executable, "-c", f"import {', '.join(SLOW_IMPORTS)}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


def install_shoal(build: Path) -> None:
    say("Building Shoal.")
    options = (
        "--no-build-isolation",
        "--check-build-dependencies",
        f"--config-settings=build-dir={build}/package",
    )
    if subprocess.run([*PIP_INSTALL, *options, "--target", build / "site", ROOT], check=False).returncode:
        sys.exit("The build failed.")


def test_command(device: str, results: Path) -> list[str]:
    (log := results / "tests.txt").write_text("")
    os.environ |= {"SHOAL_TEST_DEVICE": device, "SHOAL_TEST_RESULTS": str(log)}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine may have any
    jobs = min(4, max(2, len(os.sched_getaffinity(0)) // 2))
    return [
        *("pytest", "-p", "xdist", "-p", "timeout", "tests/gpu", "-m", "", "--quiet", "--tb=short"),
        # No signal reaches a process that is stuck in CUDA, so a late one is ended, and another takes over.
        *("--timeout=120", "--timeout-method=thread", "--max-worker-restart=100"),
        *(f"--numprocesses={jobs}", "--maxschedchunk=1", "--durations=5"),
    ]


def bench_command(device: str, results: Path) -> list[str]:
    return ["benchmarks.gpu", f"--device={device}", f"--json={results / 'benchmarks.json'}"]


def run_until(deadline: float, command: list[str]) -> int:
    process = subprocess.Popen(command, cwd=ROOT, start_new_session=True)
    try:
        return process.wait(deadline - time.monotonic())
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
        say(
            "\nInterrupted."
            if isinstance(cause, KeyboardInterrupt)
            else "\nOut of time: the rest is not run."
        )
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return 1
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a run's workers end with their driver


if __name__ == "__main__":
    sys.exit(main())
