"""Rewards in their own mesh."""

import math
import re
import textwrap

import numpy as np
import pytest

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._judge import Judge
from shoal.recipes.grpo._prompt_file import Problem
from shoal.recipes.grpo._reward import Failure, Reward
from shoal.recipes.grpo._rollouts import Rollouts

MOODY = """
    import os, signal, sys

    def one(text):
        while text == "hang":
            pass
        if text == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if text == "exit":
            sys.exit(3)
        return {"none": None, "word": "1"}[text] if text in ("none", "word") else float(text)

    def score(completions, **columns):
        return [one(text) for text in completions]
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # only so that the path is put back

    def save(source):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        return f"{tmp_path}/mine.py:score"

    return save


def judged(reward, texts, workers=2, answer=None):
    options = Options(reward=reward, reward_workers=workers, reward_timeout=3)
    lengths = np.ones(np.shape(texts), np.int64)
    rollouts = Rollouts([], texts, lengths[..., None], None, lengths, None, None)
    with shoal.start() as cluster:
        judge = Judge(cluster.spawn(Reward, workers)(reward, []), options)
        return judge.score([Problem("a", answer)] * len(texts), rollouts)


def test_each_kind_of_failure_costs_only_its_own_completion(saved):
    texts = [
        ["1", "hang", "2"],
        ["crash", "3", "exit"],
        ["4", "5", "junk"],
        ["none", "nan", "word"],
        list("678"),
    ]
    scores = judged(saved(MOODY), texts)
    nan = math.nan
    np.testing.assert_equal(scores.rewards, [[1, nan, 2], [nan, 3, nan], [4, 5, nan], [nan] * 3, [6, 7, 8]])
    assert scores.mean == 4.5
    causes = {
        (0, 1): r"(?s)deadline.*mine\.py:[56]",
        (1, 0): "SIGSEGV",
        (1, 2): r"SystemExit: 3, at .*mine\.py:10",
        (2, 2): r"ValueError: .*'junk', at .*mine\.py:11",
        (3, 0): "it returned None",
        (3, 1): "it returned nan",
        (3, 2): "it returned '1'",
    }
    assert scores.failures.keys() == causes.keys()
    for place, cause in causes.items():
        assert re.search(cause, scores.failures[place])


def test_a_reward_that_never_works_ends_the_run(saved):
    with pytest.raises(BadInput, match=r"failed on each of the first 16 completions: ValueError"):
        judged(saved(MOODY), [["junk"] * 4] * 10, workers=1)


def test_too_few_rewards_are_not_matched_up_by_guess(saved):
    reward = Reward(saved("def score(completions): return [1.0]"), [])
    assert reward.score(Problem("a", None), ["b", "c"], [[], []]) == Failure(
        "it returned 1 rewards for 2 completions"
    )


def test_a_function_gets_trls_arguments(saved):
    source = """
        async def score(prompts, completions, completion_ids, testCases, **columns):
            assert prompts == [[{"role": "user", "content": "a"}]] * 2
            assert completions == [[{"role": "assistant", "content": text}] for text in "bc"]
            assert completion_ids == [[1], [2]]
            assert columns["Level"] == columns["level"] == [3, 3]
            assert columns["elsewhere"] == [None, None]
            return testCases
    """
    problem = Problem([{"role": "user", "content": "a"}], None, {"Level": 3, "TESTCASES": 7})
    reward = Reward(saved(source), [*problem.columns, "elsewhere"])
    assert reward.score(problem, ["b", "c"], [[1], [2]]) == [7, 7]


def test_an_async_function_keeps_its_event_loop(saved):
    source = """
        import asyncio
        loops = set()

        async def score(completions):
            loops.add(asyncio.get_running_loop())
            return [len(loops)]
    """
    reward = Reward(saved(source), [])
    assert [reward.score(Problem("a", None), ["b"], [[]]) for _ in range(2)] == [[1], [1]]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def score(", r"SyntaxError: .*line 1"),
        ("\nimport absent_package", r"mine\.py, line 2: ModuleNotFoundError"),
        ("def scores(): pass", "has no function 'score'. Did you mean 'scores'?"),
        (
            "def score(completions, solution): pass",
            "takes 'solution', which is none of: answer, completion_ids",
        ),
    ],
)
def test_a_mistake_in_the_file_is_named_at_the_start(saved, source, cause):
    with pytest.raises(BadInput, match=cause):
        Reward(saved(source), ["answer"])


def test_maths_is_compared_by_value():
    texts = [r"So $\boxed{0.5}$", r"It is $\frac{2}{4}$.", "The answer is 1/3", "No idea"]
    reward = Reward("math", [])
    for answer in r"\frac{1}{2}", r"Halve it: $\boxed{1/2}$", "0.5":
        assert reward.score(Problem("a", answer), texts, []) == [1, 1, 0, 0]
    assert reward.score(Problem("a", "1,200"), ["#### 1200", "#### 200"], []) == [1, 0]


def test_maths_that_takes_for_ever_is_a_failure_and_not_a_wrong_answer():
    scores = judged("math", [["$5$"], [r"$\boxed{9^{9^{9^{9}}} + 1}$"]], workers=1, answer="5")
    assert (scores.rewards[0, 0], list(scores.failures)) == (1, [(1, 0)])
