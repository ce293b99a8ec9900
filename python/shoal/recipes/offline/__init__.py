"""Offline RL: Implicit Q-Learning and behaviour cloning. See `_loop.py` and `_algorithms.py`."""

from shoal.recipes import BadInput
from shoal.recipes._needs import require_extra
from shoal.recipes._output import Output
from shoal.recipes.offline._options import Options
from shoal.recipes.offline._result import Result

__all__ = ["Options", "Result", "train"]


def train(options: Options) -> Result:
    """Train and save a policy, printing progress. Unusable input raises `BadInput` before a worker starts."""
    require_extra("offline", "gymnasium", "matplotlib", "numpy", "safetensors", "tensorboard", "torch")
    if options.data is not None and options.data.suffix and not options.data.exists():
        raise BadInput(f"{options.data} does not exist")  # a Minari id has no suffix
    with Output("offline", options) as output:
        # These take seconds to import, which `--help` and a mistake need not wait for.
        from shoal.recipes.offline._resuming import load_data

        dataset = load_data(options, output)

        from shoal.recipes.offline import _loop

        return _loop.run(dataset, options, output)
