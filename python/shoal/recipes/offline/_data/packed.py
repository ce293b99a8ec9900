"""Reads the cells that RLlib compresses by default: base64 of LZ4 of a pickled NumPy array.

A pickle can call anything, so this one gets stand-ins for NumPy's few names, and no other name.
"""

import base64
import io
import pickle
from typing import Any

import numpy as np

from shoal.recipes.offline._spaces import Array


class _PickledCall:
    """Records how the pickle would have made an object."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _PickledCall
        raise pickle.UnpicklingError(name)


def unpack(cell: str | bytes) -> Array | None:
    """The array, or None if the cell holds anything else."""
    import pyarrow

    try:
        pickled = pyarrow.input_stream(pyarrow.py_buffer(base64.b64decode(cell)), compression="lz4").read()
        array = _Unpickler(io.BytesIO(pickled)).load()
        if array.state is None:  # protocol 5
            data, dtype, shape, order = array.arguments
        else:
            _, shape, dtype, is_fortran, data = array.state
            order = "F" if is_fortran else "C"
        values: Array = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
        return values.reshape(shape, order=order)
    except Exception:  # damaged pickles raise almost anything
        return None
