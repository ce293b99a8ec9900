"""GRPO (arXiv 2402.03300) and its variants, on meshes. `loop.py` has the algorithm and `loss.py` the loss."""

from importlib.util import find_spec
from pathlib import Path

from shoal.recipes import BadInput, require_extra
from shoal.recipes.grpo.options import BUILT_IN_REWARDS, Options
from shoal.recipes.grpo.progress import Result, Stopwatch
from shoal.recipes.grpo.tasks import load_task
from shoal.recipes.output import Output

__all__ = ["Options", "Result", "train"]


def train(options: Options) -> Result:
    """Train and save a model, printing progress. Unusable input raises `BadInput` before the first step."""
    _check_installed(options)
    watch = Stopwatch()
    task = load_task(options)
    with Output("grpo", options) as output:
        resumed = output.latest(task.digest())
        # Importing torch takes seconds, which `--help`, a typo and the reward workers need not wait for.
        from shoal.recipes.grpo import job, pretrained

        name = pretrained.noted_in(resumed.folder) if resumed else options.model
        start = pretrained.checked(pretrained.find(name), task, options)
        return job.run(start, task, options, output, resumed, watch)


def _check_installed(options: Options) -> None:
    optional = {
        "peft": options.lora,
        "math_verify": options.reward == "math",
        "pyarrow": options.data and options.data.suffix.casefold() == ".parquet",
    }
    needed = [module for module, is_needed in optional.items() if is_needed]
    require_extra("llm", "torch", "transformers", "numpy", "matplotlib", "tensorboard", *needed)
    if options.sampler == "vllm" and find_spec("vllm") is None:
        raise BadInput("--sampler vllm needs vLLM, which is not installed")
    file = options.reward.rpartition(":")[0]
    if options.reward not in BUILT_IN_REWARDS and not Path(file).expanduser().is_file():
        raise BadInput(f"--reward: there is no file {file}")
