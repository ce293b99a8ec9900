"""Gives a resumed run the data that it began with."""

import contextlib

from shoal.recipes import BadInput
from shoal.recipes._console import warn
from shoal.recipes._output import Output
from shoal.recipes.offline._data import load
from shoal.recipes.offline._data.dataset import Dataset
from shoal.recipes.offline._options import Options


def load_data(options: Options, output: Output) -> Dataset:
    """The first release read files literally, and its runs go on with the transitions that gave them."""
    checkpoint = output.resumed()
    try:
        dataset = load(options)
        output.latest(dataset.digest())
    except BadInput:
        if checkpoint and options.data:
            with contextlib.suppress(BadInput):
                dataset = load(options, literally=True)
                output.latest(dataset.digest())
                warn(f"{options.data} is read as it was when this run began. A new run would read it better")
                return dataset
        raise
    return dataset
