"""A program whose trainer grows until the kernel kills it."""

import shoal
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._out_of_memory import explaining_memory


class Hoarder:
    def step(self):
        return len([b"x" * (8 << 20) for _ in range(100)])


if __name__ == "__main__":
    with explaining_memory(Options()), shoal.start() as cluster:
        cluster.spawn(Hoarder, 1, name="trainer")().all(Hoarder.step)().result()
