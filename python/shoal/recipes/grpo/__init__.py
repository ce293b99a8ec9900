"""GRPO (arXiv 2402.03300) and its variants, on meshes and pools.

`_episodes` plays the prompts of `_data`, through `_interaction`, `_sampling` and `_rewards`. `_loop.py` takes
each step's groups through `_training` and `_reporting`.
"""

import contextlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.recipes import BadInput
from shoal.recipes._metrics import Listener
from shoal.recipes._needs import require_extra
from shoal.recipes._output import Output
from shoal.recipes.grpo._data.prompt_file import read_prompt_file
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._out_of_memory import explaining_memory
from shoal.recipes.grpo._reporting.stopwatch import Stopwatch
from shoal.recipes.grpo._result import Result

if TYPE_CHECKING:
    from shoal.recipes.grpo._plan import Plan

__all__ = ["Options", "Result", "dry_run", "train"]


def train(options: Options, callback: Listener | None = None) -> Result:
    """Train and save a model, printing progress. Unusable input raises `BadInput` before the first step.

    `callback(step, figures)` gets each line of the metrics. If it raises, the run is saved and stops.
    """
    watch = Stopwatch()
    with _planned(options) as (plan, output):
        from shoal.recipes.grpo import _job

        with explaining_memory(plan.options):
            return _job.run(plan, output, watch, callback)


def dry_run(options: Options) -> None:
    """Make the checks of `train`, and print the settings and where each role would run. Leaves nothing."""
    with _planned(options) as (plan, output):
        from shoal.recipes.grpo import _dry_run

        _dry_run.rehearse(plan, output)


@contextlib.contextmanager
def _planned(options: Options) -> Iterator[tuple["Plan", Output]]:
    _check_installed(options)
    file, held_out = (
        read_prompt_file(one, options) if one else None for one in (options.data, options.eval_data)
    )
    with Output("grpo", options) as output:
        output.resumed()
        # Importing torch takes seconds, which `--help`, a typo and the reward workers need not wait for.
        from shoal.recipes.grpo._plan import make_plan

        yield make_plan(options, file, held_out, output), output


def _check_installed(options: Options) -> None:
    optional = {
        "peft": options.lora,
        "aiohttp": options.agent,
        "math_verify": options.built_in_rewards,
        "pyarrow": any(
            one and one.suffix.casefold() == ".parquet" for one in (options.data, options.eval_data)
        ),
    }
    needed = [module for module, is_needed in optional.items() if is_needed]
    require_extra("llm", "torch", "transformers", "accelerate", "numpy", "matplotlib", "tensorboard", *needed)
    if options.needs_vllm and find_spec("vllm") is None:
        flag = "--sampler vllm" if options.sampler == "vllm" else "--tensor-parallel"
        raise BadInput(f"{flag} needs vLLM, which is not installed")
    if options.wandb and find_spec("wandb") is None:
        raise BadInput("--wandb needs the wandb package. Run: pip install wandb")
    if options.server and find_spec("openenv") is None:
        raise BadInput("--environment with a URL needs the openenv package. Run: pip install openenv")
    for name, reference in [("reward", one) for one in options.reward_functions] + options.named_code:
        if not Path(file := reference.rpartition(":")[0]).expanduser().is_file():
            raise BadInput(f"--{name}: there is no file {file}")
