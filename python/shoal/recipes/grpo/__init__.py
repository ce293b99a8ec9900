"""GRPO (arXiv 2402.03300) and its variants, on meshes. See `_loop.py` and `_loss.py`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes._output import Output
from shoal.recipes.grpo._options import Options
from shoal.recipes.grpo._out_of_memory import explaining_memory
from shoal.recipes.grpo._prompt_file import read_prompt_file
from shoal.recipes.grpo._result import Result
from shoal.recipes.grpo._stopwatch import Stopwatch
from shoal.recipes.grpo._tasks import built_in_task, task_of

__all__ = ["Options", "Result", "train"]


def train(options: Options) -> Result:
    """Train and save a model, printing progress. Unusable input raises `BadInput` before the first step."""
    _check_installed(options)
    watch = Stopwatch()
    file = read_prompt_file(options.data, options) if options.data else None
    with Output("grpo", options) as output:
        resumed = output.resumed()
        # Importing torch takes seconds, which `--help`, a typo and the reward workers need not wait for.
        from shoal.recipes.grpo import _checkpoint, _encoder, _job, _model_checks, _pretrained, _preview

        if resumed:
            _checkpoint.read_index(resumed.folder)
        name = _pretrained.noted_in(resumed.folder) if resumed else options.model
        start = _model_checks.checked(_pretrained.find(name))
        options = _model_checks.with_adapters_rank(options, start)
        encoder = _encoder.Encoder(start, options)
        task = task_of(file, options, encoder.encoded) if file else built_in_task(options, encoder.encoded)
        output.latest(task.digest)
        _preview.preview(start, task, file, encoder, options)
        start = replace(start, longest_sequence=task.longest_prompt + options.max_new_tokens)
        with explaining_memory(options):
            return _job.run(start, task, options, output, watch)


def _check_installed(options: Options) -> None:
    optional = {
        "peft": options.lora,
        "math_verify": options.built_in_rewards,
        "pyarrow": options.data and options.data.suffix.casefold() == ".parquet",
    }
    needed = [module for module, is_needed in optional.items() if is_needed]
    require_extra("llm", "torch", "transformers", "accelerate", "numpy", "matplotlib", "tensorboard", *needed)
    if options.sampler == "vllm" and find_spec("vllm") is None:
        raise BadInput("--sampler vllm needs vLLM, which is not installed")
    for file in (reward.rpartition(":")[0] for reward in options.reward_functions):
        if not Path(file).expanduser().is_file():
            raise BadInput(f"--reward: there is no file {file}")
