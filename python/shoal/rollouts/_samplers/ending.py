"""For a sampler that can serve no more."""

import os
import sys
from typing import NoReturn


def end_member(cause: str) -> NoReturn:
    """Its pool replaces it, and its episodes go on on another."""
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)
