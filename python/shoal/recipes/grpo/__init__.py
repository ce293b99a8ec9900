"""Group Relative Policy Optimization (arXiv 2402.03300) on three meshes. The algorithm is in `loop.py`."""

from shoal.recipes import require_extra
from shoal.recipes.grpo.options import Options
from shoal.recipes.grpo.output import Output
from shoal.recipes.grpo.progress import Result, Stopwatch
from shoal.recipes.grpo.tasks import load_task

__all__ = ["Options", "Result", "train"]


def train(options: Options) -> Result:
    """Train and save a model, printing progress. Unusable input raises `BadInput` before a worker starts."""
    require_extra("llm", "torch", "transformers", "numpy")
    watch = Stopwatch()
    task = load_task(options)
    with Output(options.out) as output:
        # Importing torch takes seconds, which `--help`, a typo and the reward workers need not wait for.
        from shoal.recipes.grpo import checkpoint, loop

        model = checkpoint.find(options.model)
        checkpoint.check(model, task, options)
        return loop.run(model, task, options, output, watch)
