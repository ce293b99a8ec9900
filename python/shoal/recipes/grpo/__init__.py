"""GRPO (arXiv 2402.03300) and its variants, on meshes. See `_loop.py` and `_loss.py`."""

from importlib.util import find_spec
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes._output import Output
from shoal.recipes.grpo._options import BUILT_IN_REWARDS, Options
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._stopwatch import Stopwatch
from shoal.recipes.grpo._tasks import load_task

__all__ = ["Options", "Result", "train"]


def train(options: Options) -> Result:
    """Train and save a model, printing progress. Unusable input raises `BadInput` before the first step."""
    _check_installed(options)
    watch = Stopwatch()
    task = load_task(options)
    with Output("grpo", options) as output:
        resumed = output.latest(task.digest())
        # Importing torch takes seconds, which `--help`, a typo and the reward workers need not wait for.
        from shoal.recipes.grpo import _job, _pretrained

        name = _pretrained.noted_in(resumed.folder) if resumed else options.model
        start = _pretrained.checked(_pretrained.find(name), task, options)
        return _job.run(start, task, options, output, resumed, watch)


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
