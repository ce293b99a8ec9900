"""Short runs of the recipes, timed by their own metrics. The first figures, which warm up, are left out."""

from importlib.util import find_spec
from pathlib import Path
from statistics import median

from gpu_recipes import figures, run_recipe, save_task

from benchmarks.gpu.workloads import GRPO_PHASES
from benchmarks.grpo.driver import timed_steps
from benchmarks.grpo.workloads import ON_A_GPU, TRY_OUT, questions, save_random_model
from benchmarks.outcomes import Outcome

WARM_UP = 2


def grpo(device: str, folder: Path) -> list[float]:
    task = save_task(folder, width=1024, layers=16) if device == "cuda" else save_task(folder)
    flags = "--colocate --steps=10 --prompts=8 --group=8 --max-new-tokens=32 --checkpoint-every=0"
    run_recipe("grpo", folder / "out", f"--device={device}", "--sampler=transformers", *task, *flags.split())
    return [1e3 * _median(folder / "out", f"seconds/{phase}") for phase in GRPO_PHASES]


def grpo_long(system: str, device: str, folder: Path) -> Outcome:
    """The work of `make bench-grpo`, for Shoal or one of TRL's ways."""
    needed = [] if system == "shoal" else ["trl", "datasets", *["vllm"] * (system == "trl-vllm")]
    if missing := [name for name in needed if find_spec(name) is None]:
        return Outcome("missing", f"{' and '.join(missing)} must be installed")
    workload, model = ON_A_GPU if device == "cuda" else TRY_OUT, folder / "start"
    asked = questions(None, workload.all_steps * workload.prompts)
    save_random_model(model, asked, tiny=device == "cpu")
    total = timed_steps(system, str(model), asked, workload, device, folder)
    return Outcome("ok", values=[1e6 * total.seconds / total.tokens])


def offline(device: str, folder: Path) -> list[float]:
    flags = "--steps=1000 --log-every=100 --eval-every=0 --final-episodes=1"
    run_recipe("offline", folder / "out", f"--device={device}", *flags.split())
    return [1e3 / _median(folder / "out", "updates_per_second")]


def _median(out: Path, name: str) -> float:
    return median(list(figures(out, name).values())[WARM_UP:])
