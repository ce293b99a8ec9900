"""The verdict on a loop of the user's own, whose roles sleep."""

import asyncio
import math
import time

import pytest

import shoal

STEPS = 4


class Role:
    def work(self, seconds):
        time.sleep(seconds)

    async def work_beside_others(self, seconds):
        await asyncio.sleep(seconds)


def loop(cluster, pools, slow, method=Role.work, call_seconds=0.06):
    """In lockstep, with four calls a step on each pool. Its steps replace those of the last loop."""
    for step in range(STEPS):
        seconds = {}
        for name, pool in pools.items():
            began = time.perf_counter()
            for call in [pool.call(method)(call_seconds * (name == slow)) for _ in range(4)]:
                call.result()
            seconds[f"seconds/{name}"] = time.perf_counter() - began
        shoal.log(step, **seconds)
    return cluster.bottleneck()


@pytest.fixture
def cluster():
    with shoal.start() as cluster:
        yield cluster


def pools_of(cluster):
    names = {"sample": "samplers", "tools": "my_tools", "reward": "reward", "train": "trainer"}
    meshes = {figure: cluster.spawn(Role, name=name)() for figure, name in names.items()}
    return {figure: mesh.ready().pool() for figure, mesh in meshes.items()}


def test_each_role_in_turn_is_the_slow_one(cluster):
    pools = pools_of(cluster)
    assert cluster.bottleneck() is None
    found = [loop(cluster, pools, slow) for slow in pools]
    assert [(one.role, one.pool, one.size) for one in found] == [
        ("samplers", "samplers", 2),
        ("tools", "my_tools", 2),
        ("rewards", "reward", 2),
        ("trainers", None, None),
    ]
    assert "(steps 1 to 3)" in found[1].text
    assert found[1].advice == "Try 2 members in pool 'my_tools', not 1."


def test_no_resize_is_advised_for_calls_that_are_slow_but_do_not_queue(cluster):
    found = loop(cluster, pools_of(cluster), "tools", Role.work_beside_others, 0.4)
    assert (found.role, found.pool, found.size) == ("tools", None, None)
    assert "more may not help" in found.advice


@pytest.mark.parametrize(
    ("seconds", "bound", "role", "advice"),
    [
        ({"train": 7, "sample": 3}, 0, "trainers", "saves up to 30%"),
        ({"train": 7, "sample": 3}, 2, "samplers", "Give the samplers"),  # faster trainers would only wait
        ({"train": 9, "sample": 1}, 2, "trainers", "more trainers"),
        ({"train": 3, "sample": 0, "push": 7}, 2, "pushes", "No resize helps"),
        ({"train": 1, "sample": math.nan, "tools": -5, "reward": 2}, None, "rewards", "Give the rewards"),
        ({"train": 1, "push": 1}, 0, None, None),
        ({"train": 0, "sample": 0}, 0, None, None),
    ],
)
def test_what_the_figures_mean(cluster, seconds, bound, role, advice):
    shoal.log(1, staleness_bound=bound, **{f"seconds/{name}": value for name, value in seconds.items()})
    found = cluster.bottleneck()
    assert (found and found.role) == role
    assert not found or advice in found.advice
