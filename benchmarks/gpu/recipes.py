"""Short runs of the recipes, timed by their own metrics. The first figures, which warm up, are left out."""

from pathlib import Path
from statistics import median

from gpu_recipes import figures, run_recipe, save_task

from benchmarks.gpu.workloads import GRPO_PHASES

WARM_UP = 2


def grpo(device: str, folder: Path) -> list[float]:
    task = save_task(folder, width=1024, layers=16) if device == "cuda" else save_task(folder)
    flags = "--colocate --steps=10 --prompts=8 --group=8 --max-new-tokens=32 --checkpoint-every=0"
    run_recipe("grpo", folder / "out", f"--device={device}", "--sampler=transformers", *task, *flags.split())
    return [1e3 * _median(folder / "out", f"seconds/{phase}") for phase in GRPO_PHASES]


def offline(device: str, folder: Path) -> list[float]:
    flags = "--steps=1000 --log-every=100 --eval-every=0 --final-episodes=1"
    run_recipe("offline", folder / "out", f"--device={device}", *flags.split())
    return [1e3 / _median(folder / "out", "updates_per_second")]


def _median(out: Path, name: str) -> float:
    return median(list(figures(out, name).values())[WARM_UP:])
