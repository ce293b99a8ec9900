"""Says that a worker has died, where its error is handled and so would go unseen."""

import functools
import sys


@functools.lru_cache(16)  # one death fails many calls
def tell_of_death(death: str, remedy: str) -> None:
    print(f"shoal: {death}\n  {remedy}", file=sys.stderr, flush=True)
