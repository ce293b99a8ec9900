"""Rewards in their own mesh."""

import asyncio
import contextlib
import functools
import hashlib
import math
import os
import pathlib
import re
import signal
import sys
import time

import numpy as np
import pytest
from scripting import script_of

import shoal
from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._data.problem import Problem
from shoal.recipes.grpo._rewards import caller
from shoal.recipes.grpo._rewards.reward import Failure, Reward
from shoal.recipes.grpo._rewards.reward_function import Completion, Group
from shoal.recipes.grpo._rewards.reward_pool import RewardPool
from shoal.recipes.grpo._rewards.tally import Tally


def moody():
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


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # only so that the path is put back

    def save(source):
        (tmp_path / "mine.py").write_text(source if isinstance(source, str) else script_of(source))
        return f"{tmp_path}/mine.py:score"

    return save


def group_of(texts, answer=None):
    completions = [Completion(one, [1], False) if isinstance(one, str) else one for one in texts]
    return Group(Problem("a", answer), completions)


@contextlib.contextmanager
def pool_of(options):
    with shoal.start() as cluster:
        mesh = cluster.spawn(Reward, options.reward_workers, name="reward")(options, {"a.csv": []})
        yield cluster, RewardPool(mesh, options)


@contextlib.contextmanager
def scoring(reward, answer=None, **options):
    """Yields a function that scores groups of texts, all at once."""
    options = Options(reward=reward, **options)
    tally = Tally(options)

    async def score(texts):
        return tally.join(await asyncio.gather(*(pool.score(group_of(one, answer)) for one in texts)))

    with pool_of(options) as (_, pool), asyncio.Runner() as runner:
        yield lambda texts: runner.run(score(texts))


def verdict_on(reward, problem, *texts, columns=(), truncated=False, **options):
    completions = [Completion(text, [number], truncated) for number, text in enumerate(texts, start=1)]
    actor = Reward(Options(reward=reward, **options), {"a.csv": columns})
    verdict = getattr(actor, *actor.methods())(Group(problem, completions, steps_done=3))
    return asyncio.run(verdict) if asyncio.iscoroutine(verdict) else verdict


def scored(*arguments, **keywords):
    verdict = verdict_on(*arguments, **keywords)
    return verdict if isinstance(verdict, Failure) else verdict.values


def test_each_kind_of_failure_costs_only_its_own_completion(saved):
    texts = [
        ["1", "hang", "2"],
        ["crash", "3", "exit"],
        ["4", "5", "junk"],
        ["none", "nan", "word"],
        list("678"),
    ]
    with scoring(saved(moody), reward_workers=2, reward_timeout=1) as score:
        score([["0"], ["0"]])
        scores = score(texts)
    nan = math.nan
    np.testing.assert_equal(scores.rewards, [[1, nan, 2], [nan, 3, nan], [4, 5, nan], [nan] * 3, [6, 7, 8]])
    assert scores.mean == 36 / 15
    lines = [line.strip() for line in script_of(moody).splitlines()]
    hang, exits, returns = (
        next(number for number, line in enumerate(lines, 1) if line.startswith(start))
        for start in ("while", "sys.exit", "return")
    )
    causes = {
        (0, 1): rf"(?s)deadline.*mine\.py:({hang}|{hang + 1}).*raise --reward-timeout",
        (1, 0): "SIGSEGV",
        (1, 2): rf"SystemExit: 3, at .*mine\.py:{exits}",
        (2, 2): rf"ValueError: .*'junk', at .*mine\.py:{returns}",
        (3, 0): "it returned None",
        (3, 1): "it returned nan",
        (3, 2): "it returned '1'",
    }
    assert scores.failures.keys() == causes.keys()
    for place, cause in causes.items():
        assert re.search(cause, scores.failures[place])


def test_a_failure_counts_as_the_lowest_reward_so_far(saved):
    with scoring(saved(moody)) as score:
        assert score([["1", "junk", "junk", "junk"]]).mean == 0.25
        assert score([["-1", "-5"]]).mean == score([["-1", "junk"]]).mean == -3


def test_a_reward_that_never_works_ends_the_run(saved):
    with (
        scoring(saved(moody)) as score,
        pytest.raises(BadInput, match=r"each of the first 16 .*: ValueError"),
    ):
        score([["junk"] * 4] * 10)


def outage():
    def score(completions):
        if (down := pathlib.Path(__file__).with_name("down")).exists():
            down.write_text(calls_left := down.read_text().removeprefix("."))
            if not calls_left:
                down.unlink()
            raise ConnectionError("the judge is down")
        return list(map(float, completions))


def test_a_reward_that_stops_working_ends_the_run_but_an_outage_does_not(
    saved, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(caller, "_PAUSES", [0.01])
    with scoring(saved(outage), prompts=1, group=2) as score:
        score([["1"]])
        (tmp_path / "down").write_text("....")  # the group, its two completions, and one try on the old one
        assert len(score([["1", "2"]]).failures) == 2
        assert "Trying again" in capsys.readouterr().err
        assert score([["1"]]).mean == 1
        (tmp_path / "down").write_text("for good")
        with pytest.raises(shoal.Error, match=r"has stopped working.*ConnectionError: the judge is down"):
            score([["1", "2"]])


def test_a_reward_that_fails_on_all_that_is_new_ends_the_run(saved):
    with scoring(saved(moody)) as score:
        score([["1"]])
        for _ in range(4):
            score([["junk", "junk"]])
        with pytest.raises(shoal.Error, match="failed on all of 5 batches in a row: ValueError"):
            score([["junk", "junk"]])


def lazy(seconds):
    def program():
        @functools.cache
        def load():
            time.sleep(seconds)

        def score(completions):
            load()
            while "hang" in completions:
                pass
            return list(map(float, completions))

    return program


def test_a_reward_gets_time_to_start_and_again_after_a_restart(saved):
    with scoring(saved(lazy(seconds=0.6)), reward_timeout=0.4) as score:
        assert score([["1"]]).mean == 1
        np.testing.assert_equal(score([["hang"], ["2"]]).rewards, [[math.nan], [2]])


def test_a_reward_that_never_starts_names_the_flag(saved):
    refused = pytest.raises(BadInput, match=r"the first 2 completions.*raise --reward-timeout")
    with scoring(saved(lazy(seconds=60)), reward_timeout=0.02) as score, refused:
        score([["1"] * 4] * 4)


def test_several_rewards_add_up_by_weight_and_each_has_its_mean(saved):
    rewards = ["exact", saved(moody)]
    with scoring(rewards, answer="4", reward_weight=[10, 0.5]) as score:
        scores = score([["4", "2", "none", "junk"]])
    np.testing.assert_equal(scores.rewards, [[12, 1, 0, math.nan]])
    assert (scores.mean, scores.means) == (13 / 4, {"exact": 1 / 4, "score": 6 / 3})
    assert scores.failures[0, 3].startswith("score: ValueError")


def test_too_few_rewards_are_not_matched_up_by_guess(saved):
    verdict = scored(saved("def score(completions): return [1.0]"), Problem("a", None), "b", "c")
    assert verdict == Failure("it returned 1 rewards for 2 completions")


def test_truncation_matters_to_built_in_rewards_on_files_and_is_told_to_functions(saved):
    rewards = ["exact", saved("def score(truncated): return truncated")]
    problem = Problem("a", "7")
    assert scored(rewards, problem, "7 Bob", data="a.csv") == [[1, 0]]
    assert scored(rewards, problem, "7 Bob", data="a.csv", truncated=True) == [[0, 1]]
    assert scored(rewards, problem, "7 Bob", truncated=True) == [[1, 1]]
    assert scored(rewards, problem, "7 Bob", truncated=True, task="calculator") == [[0, 1]]


def test_a_function_gets_trls_arguments(saved):
    def program():
        async def score(prompts, completions, completion_ids, testCases, **columns):
            assert prompts == [[{"role": "user", "content": "a"}]] * 2
            assert completions == [[{"role": "assistant", "content": text}] for text in "bc"]
            assert completion_ids == [[1], [2]]
            assert columns["Level"] == columns["level"] == [3, 3]
            assert columns["elsewhere"] == [None, None]
            return testCases

    problem = Problem([{"role": "user", "content": "a"}], None, {"Level": 3, "TESTCASES": 7})
    assert scored(saved(program), problem, "b", "c", columns=[*problem.columns, "elsewhere"]) == [[7], [7]]


def test_the_sources_of_a_reward_include_what_it_imports_from_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # only so that the path is put back
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/front.py").write_text("import colorsys\nfrom behind import score")
    (tmp_path / "rewards/behind.py").write_text(source := "def score(completions): pass")
    sources = Reward(Options(reward="rewards/front.py:score"), {}).sources()
    assert list(sources) == ["rewards/front.py", "rewards/behind.py"]
    assert sources["rewards/behind.py"] == hashlib.sha256(source.encode()).hexdigest()


def test_a_function_that_returns_a_coroutine_keeps_its_event_loop(saved):
    def program():
        loops = set()

        async def count():
            loops.add(asyncio.get_running_loop())
            return [len(loops)]

        def score(completions):
            return count()

    reward, group = (
        Reward(Options(reward=saved(program)), {"a.csv": []}),
        Group(Problem("a", None), [Completion("b", [], False)]),
    )
    assert [reward.score(group).values for _ in range(2)] == [[[1]]] * 2


def judges():
    arrived, everyone = [], asyncio.Event()

    async def meet(text):
        if text == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if text == "meet":
            arrived.append(text)
            if len(arrived) == 9:
                everyone.set()
            await everyone.wait()
        await asyncio.sleep(60 if text == "hang" else 0.02)
        return 1

    async def score(completions):
        return [await meet(completions[-1])] * len(completions)

    async def each(solution_str):
        return await meet(solution_str)

    def plain(completions):
        return [asyncio.run(asyncio.sleep(0, 10))] * len(completions)


def test_async_rewards_run_at_once_and_a_crash_among_them_costs_one_completion(saved):
    file = saved(judges).removesuffix("score")
    with scoring([file + name for name in ("score", "plain", "each")], reward_timeout=0.5) as score:
        score([["first"]])
        met = score([["meet"] * 2] * 3)  # three calls of one function and six of another wait for each other
        assert (met.rewards.tolist(), met.retried) == ([[12, 12]] * 3, [])
        score([["what a new worker starts on"]])
        scores = score([["a", "b"], ["a", "crash"], ["hang", "b"]])
    np.testing.assert_equal(scores.rewards, [[12, 12], [12, math.nan], [math.nan, 12]])
    assert "SIGSEGV" in scores.failures[1, 1]
    assert "--reward-timeout" in scores.failures[2, 0]


def test_a_function_gets_trls_state_and_logs(saved):
    def program():
        def score(completions, trainer_state, log_metric, log_extra):
            log_metric("seen", len(completions))
            log_extra("upper", [text.upper() for text in completions])
            return [trainer_state.global_step / trainer_state.max_steps] * 2

    values, log = verdict_on(saved(program), Problem("a", None), "b", "c", steps=6)
    assert (values, log.metrics, log.extras) == ([[0.5]] * 2, [("seen", 2)], [{"upper": "B"}, {"upper": "C"}])


VERLS_ROW = {"data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"bonus": 2}}


def test_a_function_with_verls_signature_scores_each_completion_and_may_return_a_dict(saved):
    def program():
        def score(data_source, solution_str, ground_truth, extra_info=None, method="strict"):
            assert (data_source, method) == ("sums", "strict")
            if solution_str == "?":
                return {"acc": 0}
            is_right = int(solution_str) == int(ground_truth)
            return {
                "score": is_right * extra_info.pop("bonus"),
                "acc": is_right,
                "pred": pathlib.Path(solution_str),
            }

    values, log = verdict_on(saved(program), Problem("a", None, VERLS_ROW), *"54x?", columns=VERLS_ROW)
    assert values[:2] == [[0], [2]]
    assert values[2].cause.startswith("ValueError")
    assert "which has no 'score'" in values[3].cause
    assert log.metrics == [("acc", 0), ("acc", 1)]
    assert log.extras[1] == {"acc": True, "pred": "4"}


def test_verls_batch_signature_and_a_file_in_another_form(saved):
    def program():
        def score(data_sources, solution_strs, ground_truths, extra_infos):
            assert (data_sources, extra_infos) == ([None] * 2, [{}] * 2)
            return [text == truth for text, truth in zip(solution_strs, ground_truths, strict=True)]

    assert scored(saved(program), Problem("a", None, {"Answer": "4"}), "5", "4", columns=["Answer"]) == [
        [0],
        [1],
    ]
    with pytest.raises(BadInput, match=r"takes 'ground_truths'.*a\.csv.*--answer-key"):
        scored(saved(program), Problem("a", None), "4", columns=["result"])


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
        Reward(Options(reward=saved(source)), {"a.csv": ["answer"]})


@pytest.mark.slow
def test_maths_that_takes_for_ever_is_a_failure_and_not_a_wrong_answer():
    with scoring("math", answer="5", reward_timeout=2) as score:
        scores = score([["$2+3$"], [r"$\boxed{9^{9^{9^{9}}} + 1}$"]])
    assert (scores.rewards[0, 0], list(scores.failures)) == (1, [(1, 0)])


def test_a_reward_that_returns_one_number_is_told_to_return_a_list(saved):
    verdict = scored(saved("def score(completions): return 1.0"), Problem("a", None), "x")
    assert verdict == Failure("it returned 1.0, not a list with a reward for each completion")


def test_columns_whose_names_differ_only_in_case_each_reach_a_reward(saved):
    reward = saved("def score(n, N): return [n[0] - N[0]]")
    assert scored(reward, Problem("a", None, {"n": 3, "N": 1}), "x", columns=["n", "N"]) == [[2]]


def test_first_groups_of_one_may_fail_without_the_reward_being_broken(saved):
    with scoring(saved(moody)) as score:
        scores = score([["junk"]] * 15 + [["1"]])
    assert (len(scores.failures), scores.mean) == (15, 1 / 16)


def test_a_small_first_batch_that_fails_whole_is_refused(saved):
    with scoring(saved(moody)) as score, pytest.raises(BadInput, match=r"the first 3 .*: ValueError"):
        score([["junk"]] * 3)


def test_a_time_out_does_not_count_the_wait_for_a_worker(saved):
    def program():
        def score(completions):
            time.sleep(0.05)
            return [1]

    with scoring(saved(program), reward_timeout=0.5) as score:
        assert score([["a"]] * 20).mean == 1


def ended(reward=None, error=None, text="1"):
    return Completion(text, [1], False, reward=reward, error=error)


def test_an_episodes_own_reward_is_a_further_part(saved):
    with scoring(saved(moody), reward_weight=10) as score:
        assert score([["1"]]).means == {}
        scores = score([[ended(2), ended(-4, text="none"), ended(5, text="junk")], ["3", "3", "3"]])
    np.testing.assert_equal(scores.rewards, [[12, -4, math.nan], [30] * 3])
    assert scores.means == {"score": 10 / 5, "episode": (2 - 4 - 4) / 3}


def test_episodes_that_failed_are_not_scored_nor_held_against_the_reward(saved):
    with scoring(saved(moody)) as score:
        for _ in range(6):
            assert score([[ended(error="it raised", text="crash")] * 4] * 5).failures == {}
        scores = score([[ended(7, "it raised", "crash"), "-2", "junk"]])
    np.testing.assert_equal(scores.rewards, [[math.nan, -2, math.nan]])
    assert (scores.episode_failures, list(scores.failures)) == ({(0, 0): "it raised"}, [(0, 2)])
    assert scores.mean == -2


def test_episodes_own_rewards_need_no_workers():
    options = Options(reward=None, agent="mine.py:run", data="unread.jsonl")
    scores = asyncio.run(RewardPool(None, options).score(group_of([ended(3), ended()])))
    scores = Tally(options).join([scores])
    assert (scores.mean, scores.means, scores.failures) == (1.5, {}, {})
    assert "gave no reward" in scores.episode_failures[0, 1]


def test_an_interactive_episode_reaches_a_reward_as_its_messages_and_environment(saved):
    def program():
        def score(completions, **columns):
            return [len(completions[0]) * columns["environments"][0]["points"]]

    messages = [{"role": role, "content": "4"} for role in ("assistant", "tool", "assistant")]
    group = group_of([Completion("4", [1], False, messages, functools.partial(dict, points=5))], answer="4")
    options = Options(reward=["exact", saved(program)], environment="mine.py:Game")
    with pool_of(options) as (_, pool):
        assert pool.takes_environments
        assert asyncio.run(pool.score(group)).rewards.tolist() == [[16]]


def test_a_cancelled_score_ends_its_calls_and_gives_back_its_room(saved, tmp_path):
    def program():
        async def score(completions):
            if "hang" in completions:
                with pathlib.Path(__file__).with_name("log").open("a", buffering=1) as log:
                    try:
                        print("began", file=log)
                        await asyncio.sleep(60)
                    finally:
                        print("ended", file=log)
            return [1]

    async def logged(text):
        while (tmp_path / "log").read_text() != text:
            await asyncio.sleep(0.01)

    async def main():
        tasks = [asyncio.create_task(pool.score(group_of(["hang"]))) for _ in range(3)]
        await logged("began\n")
        for task in tasks:
            task.cancel()
        await logged("began\nended\n")
        assert (await pool.score(group_of(["a"]))).mean == 1
        assert asyncio.all_tasks() == {asyncio.current_task()}

    (tmp_path / "log").touch()
    with pool_of(Options(reward=saved(program))) as (_, pool):
        asyncio.run(main())


class Player:
    def __init__(self, pool):
        self.pool = pool

    async def score(self, *groups):
        return await asyncio.gather(*map(self.pool.score, groups))


def test_a_crash_that_one_worker_causes_costs_no_completion_of_another_worker(saved):
    options = Options(reward=saved(judges).removesuffix("score") + "each")
    with pool_of(options) as (cluster, pool):
        players = cluster.spawn(Player, 3)(pool)
        players.all(Player.score)(group_of(["first"])).result()
        texts = ["a", "crash"], ["a", "b"], ["crash", "b"]
        calls = [players[at].one(Player.score)(*[group_of(one)] * 2) for at, one in enumerate(texts)]
        scores = Tally(options).join([one for call in calls for one in call.result()])
    assert scores.failures.keys() == {(0, 1), (1, 1), (4, 0), (5, 0)}
