"""Has each worker of a tensor-parallel engine note its own slices, as they are."""

import witness

witness._unfused = lambda model: model.named_parameters()
