"""Plans of forward passes."""

import random

import pytest

import shoal


def test_the_documented_plan():
    assert shoal.pack([10, 20], [[50, 30, 0], [60, 70]], 100) == [[(0, 0), (0, 1)], [(1, 1)], [(1, 0)]]
    assert shoal.pack([], [], 1) == shoal.pack([5], [[]], 1) == []


@pytest.mark.parametrize("seed", range(30))
def test_each_completion_is_in_one_pass_and_passes_are_full_but_not_overfull(seed):
    rng = random.Random(seed)
    prompts, budget = [rng.randrange(40) for _ in range(12)], rng.randrange(1, 400)
    groups = [[rng.randrange(60) for _ in range(rng.randrange(9))] for _ in prompts]
    plan = shoal.pack(prompts, groups, budget)

    wanted = [(row, at) for row, group in enumerate(groups) for at, length in enumerate(group) if length]
    assert sorted(member for one in plan for member in one) == wanted
    rows = [{row for row, _ in one} for one in plan]
    costs = []
    for one, held in zip(plan, rows, strict=True):
        costs.append(sum(prompts[row] for row in held) + sum(groups[row][at] for row, at in one))
        assert one == sorted(one)
        assert len(one) == 1 or costs[-1] <= budget
    assert len(costs) < 2 or sum(sorted(costs)[:2]) > budget
    for row, group in enumerate(groups):
        assert prompts[row] + sum(group) > budget or sum(row in held for held in rows) <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], [], 9), "1 prompts, but 0 groups"),
        (([1], [[-2]], 9), "cannot be -2"),
        (([1], [[1]], 0), "budget"),
    ],
)
def test_bad_lengths_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        shoal.pack(*arguments)
