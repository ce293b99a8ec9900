"""Groups and cohorts of episodes, against a real pool of simulated samplers."""

import asyncio
import contextlib
import math
import os
import random
import signal
import sys

import pytest
from simulated import CRASH, HANG, REFUSE, TORN_ONCE, Echo

import shoal
from shoal.rollouts import Cohort, Policy

in_a_cohort_or_not = pytest.mark.parametrize("cohort", [None, Cohort("both", 2)], ids=["alone", "cohort"])


@pytest.fixture
def samplers(cluster, tmp_path):
    mesh = cluster.spawn(Echo, env={"RELEASE": str(tmp_path / "release")})()
    yield mesh.pool()
    mesh.stop(wait=False)


def play(samplers, episode, copies=1, cohort=None, **options):
    return asyncio.run(Policy(samplers, **options).play(episode, copies, seed=5, cohort=cohort))


async def until_open(samplers, count):
    while sum(await samplers.all(Echo.read)("open")) != count:
        await asyncio.sleep(0.005)


def grow_to_two(samplers):
    """Until both take calls, since one member can serve a whole burst before the other is seen to be free."""
    samplers.resize(2).result()
    pids = set()
    while len(pids) < 2:
        pids.add(samplers.call(Echo.pid)().result())


def calls_of(samplers):
    return [call for calls in samplers.all(Echo.read)("calls").result() for call in calls]


async def two_turns(chat):
    first = await chat.complete([1])
    await chat.complete([1, *first.tokens, 2])
    return chat.copy


def test_a_group_keeps_to_one_sampler_and_groups_spread(samplers):
    grow_to_two(samplers)
    policy = Policy(samplers)

    async def main():
        return await asyncio.gather(*(policy.play(two_turns, 3, seed=seed) for seed in range(20)))

    groups = asyncio.run(main())
    assert all([episode.reward for episode in group] == [0, 1, 2] for group in groups)
    pids = [{one.traces[0].tokens[at] for one in group for at in (1, 4)} for group in groups]
    assert {len(of_group) for of_group in pids} == {1}
    assert len(set.union(*pids)) == 2
    draws = [(request.seed, request.copy) for _, [request] in calls_of(samplers)]
    assert len(set(draws)) == len(draws) == 120


@in_a_cohort_or_not
def test_an_episode_goes_on_from_its_tokens_when_its_sampler_is_killed(samplers, tmp_path, cohort, capsys):
    async def episode(chat):
        first = await chat.complete([1])
        await chat.complete([1, *first.tokens, HANG])

    async def main():
        [old] = await samplers.all(Echo.pid)()
        playing = asyncio.create_task(Policy(samplers).play(episode, 2, seed=0, cohort=cohort))
        while sum(len(requests) for _, requests in calls_of(samplers)) < 4:
            await asyncio.sleep(0.005)
        (tmp_path / "release").touch()
        os.kill(old, signal.SIGKILL)
        return old, await playing, *await samplers.all(Echo.pid)()

    old, group, new = asyncio.run(main())
    for one in group:
        [trace] = one.traces
        assert (one.ending, one.turns, trace.tokens) == ("stop", 2, [1, old, 1, HANG, new, 4])
        assert trace.mask == [False, True, True, False, True, True]
    assert capsys.readouterr().err.count(f"(pid {old}) was killed by SIGKILL") == 1


def test_a_turn_that_fails_as_it_is_cancelled_does_not_fail_the_program():
    async def episode(chat):
        turn = asyncio.create_task(chat.complete([REFUSE]))
        await asyncio.sleep(0)
        samplers.all(Echo.pid)().result()  # blocks the loop until the refusal has come
        turn.cancel()
        await asyncio.wait([turn])
        return float(turn.cancelled())

    with shoal.start() as own:  # whose end raises an error that nobody has read
        samplers = own.spawn(Echo)().ready().pool()
        assert asyncio.run(Policy(samplers).play(episode, seed=0))[0].reward == 1


def test_every_turn_says_when_its_group_began_but_a_cohorts_do_not(samplers):
    async def episode(chat):
        await chat.complete([1])
        await chat.complete([2])

    policy = Policy(samplers)
    for cohort in None, None, Cohort("timeless", 2):
        asyncio.run(policy.play(episode, 2, seed=0, cohort=cohort))
    began = [request.began for _, requests in calls_of(samplers) for request in requests]
    assert began == [began[0]] * 4 + [began[4]] * 4 + [0] * 4
    assert 0 < began[0] < began[4]


def test_a_wait_for_the_cohorts_tools_does_not_count_as_sampling(samplers):
    async def episode(chat):
        await asyncio.sleep(chat.copy)
        await chat.complete([1])

    samplers.all(Echo.pid)().result()
    early, late = play(samplers, episode, 2, Cohort("both", 2, math.inf))
    assert early.seconds > 0.9
    assert early.sampling_seconds == pytest.approx(late.sampling_seconds, abs=0.3)


def test_an_episode_goes_on_when_its_sampler_leaves_between_turns(samplers):
    grow_to_two(samplers)
    policy, begun, has_shrunk = Policy(samplers), [], asyncio.Event()

    async def episode(chat):
        begun.append(first := await chat.complete([1]))
        await has_shrunk.wait()
        await chat.complete([1, *first.tokens, 2])

    async def main():
        groups = asyncio.gather(*(policy.play(episode, 2, seed=seed) for seed in range(20)))
        while len(begun) < 40:
            await asyncio.sleep(0.005)
        await samplers.resize(1)
        has_shrunk.set()
        return [one.traces[0].tokens for group in await groups for one in group]

    rows = asyncio.run(main())
    assert len({row[1] for row in rows}) == 2
    assert {row[4] for row in rows} == set(samplers.all(Echo.pid)().result())


def test_a_turn_that_met_torn_weights_is_asked_again(samplers):
    async def episode(chat):
        await chat.complete([TORN_ONCE])

    assert [(one.ending, one.turns) for one in play(samplers, episode)] == [("stop", 1)]


@in_a_cohort_or_not
@pytest.mark.parametrize(("token", "kind"), [(REFUSE, ValueError), (CRASH, shoal.Error)])
def test_the_samplers_failure_is_raised_even_if_the_episode_hides_it(samplers, cohort, token, kind):
    async def episode(chat):
        with contextlib.suppress(Exception):
            await chat.complete([token])
        return 1.0

    with pytest.raises(kind):
        play(samplers, episode, 2, cohort)


@in_a_cohort_or_not
@pytest.mark.parametrize("ends_by", ["returning", "cancel", "failure"])
def test_a_group_releases_its_key_however_it_ends(samplers, monkeypatch, cohort, ends_by):
    bound, call, release = set(), samplers.call, samplers.release
    monkeypatch.setattr(samplers, "call", lambda method, key: bound.add(key) or call(method, key=key))
    monkeypatch.setattr(samplers, "release", lambda key: bound.remove(key) or release(key))
    policy = Policy(samplers)

    async def episode(chat):
        assert len(bound) == 1
        await chat.complete([{"returning": 1, "cancel": HANG, "failure": REFUSE}[ends_by]])

    async def main():
        playing = asyncio.create_task(policy.play(episode, 2, seed=0, cohort=cohort))
        if ends_by == "cancel":
            await until_open(samplers, 1 if cohort else 2)
            playing.cancel()
        await asyncio.wait([playing])
        await until_open(samplers, 0)
        return "cancel" if playing.cancelled() else "failure" if playing.exception() else "returning"

    assert asyncio.run(main()) == ends_by
    assert not bound
    assert not policy._cohorts


@in_a_cohort_or_not
@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero, at " + __file__),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: asyncio.Future().result(), "InvalidStateError"),
        (lambda: math.nan, "ValueError: it returned nan, not a finite number"),
        (lambda: "1", "ValueError: it returned '1'"),
        (lambda: {}["x" * 10**6], "KeyError: 'xxx"),
    ],
)
def test_one_episode_raises_and_the_others_finish(samplers, cohort, mishap, error):
    async def episode(chat):
        await chat.complete([1])
        return await two_turns(chat) if chat.copy else mishap()

    failed, sound = play(samplers, episode, 2, cohort)
    assert (failed.ending, failed.reward, failed.turns) == ("error", None, 1)
    assert failed.error.startswith(error)
    assert len(failed.error) < 3000
    assert (sound.ending, sound.reward, sound.turns, sound.error) == ("stop", 1, 3, None)


def test_an_episode_that_awaits_a_cancelled_task_ends_alone(samplers):
    async def episode(chat):
        if chat.copy:
            return await two_turns(chat)
        (task := asyncio.create_task(asyncio.sleep(60))).cancel()
        return await task

    assert [one.ending for one in play(samplers, episode, 2)] == ["error", "stop"]


def test_a_time_out_ends_one_episode_and_does_not_count_waits_for_the_policy(samplers):
    async def episode(chat):
        if chat.copy:
            return await two_turns(chat)
        await chat.complete([1])
        return await asyncio.sleep(60)

    async def main():
        [pid] = await samplers.all(Echo.pid)()
        os.kill(pid, signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.7, os.kill, pid, signal.SIGCONT)
        return await Policy(samplers, timeout=0.5).play(episode, 2, seed=0)

    hung, sound = asyncio.run(main())
    assert (hung.ending, hung.error, hung.turns) == ("timeout", "it ran for 0.5 s", 1)
    assert (sound.ending, sound.turns) == ("stop", 2)
    assert sound.sampling_seconds > 0.5


@pytest.mark.parametrize("cohort", [None, Cohort("one", 1)])
@pytest.mark.parametrize("gives_up", [True, False], ids=["given up", "left open"])
def test_a_turn_that_nobody_waits_for_frees_its_sampler(samplers, cohort, gives_up):
    async def episode(chat):
        turn = asyncio.create_task(chat.complete([HANG]))
        await until_open(samplers, 1)
        if gives_up:
            turn.cancel()

    async def main():
        [one] = await Policy(samplers).play(episode, seed=0, cohort=cohort)
        await until_open(samplers, 0)
        return one

    assert asyncio.run(main()).turns == 0


def test_a_cohorts_rounds_do_not_depend_on_timing(samplers):
    policy = Policy(samplers)

    def rounds(timing):
        chance, cohort = random.Random(timing), Cohort(f"timing {timing}", 6, patience=math.inf)

        async def group(number):
            async def episode(chat):
                for turn in range(number + chat.copy):  # so that one of them has none
                    await asyncio.sleep(chance.uniform(0, 0.01))
                    await asyncio.gather(
                        *(chat.complete([number, turn, part]) for part in range(1 + turn % 2))
                    )

            await asyncio.sleep(chance.uniform(0, 0.01))
            await policy.play(episode, 2, seed=number, cohort=cohort)

        async def main():
            await asyncio.gather(*map(group, range(3)))

        asyncio.run(main())
        return [requests for name, requests in calls_of(samplers) if name == cohort.name]

    first = rounds(0)
    assert list(map(len, first)) == [5, 6, 1]
    assert all(rounds(timing) == first for timing in range(1, 8))


def test_a_long_round_does_not_use_up_a_cohorts_patience(samplers):
    async def episode(chat):
        first = asyncio.create_task(chat.complete([1]))
        if chat.copy:
            await asyncio.sleep(0.05)  # so that this comes while the round is open
            await chat.complete([2])
        await first

    async def main():
        [pid] = await samplers.all(Echo.pid)()
        os.kill(pid, signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.8, os.kill, pid, signal.SIGCONT)
        await Policy(samplers).play(episode, 2, seed=0, cohort=Cohort("slow", 2, patience=0.4))

    asyncio.run(main())
    assert [(name, len(requests)) for name, requests in calls_of(samplers)] == [("slow", 2), ("slow", 1)]


@pytest.mark.parametrize("holds_it_for", ["the episode", "a turn"])
def test_a_cohort_behind_a_semaphore_waits_once_and_breaks_up(samplers, holds_it_for):
    semaphore, turns = asyncio.Semaphore(1), 1 if holds_it_for == "a turn" else 20

    async def episode(chat):
        for _ in range(20 // turns):
            async with semaphore:
                for _ in range(turns):
                    await chat.complete([1])

    group = play(samplers, episode, 4, Cohort("narrow", 4, patience=0.3))
    assert [one.turns for one in group] == [20] * 4
    assert max(one.seconds for one in group) < 10 * 0.3
    assert {name for name, _ in calls_of(samplers)} == {None}


def test_a_cohort_goes_on_without_groups_that_never_join(samplers):
    play(samplers, two_turns, 2, Cohort("replayed", 6, patience=0.2))
    assert [(name, len(requests)) for name, requests in calls_of(samplers)] == [("replayed", 2)] * 2


def test_a_cancelled_group_leaves_the_rest_of_its_cohort_alone(samplers):
    policy, cohort = Policy(samplers), Cohort("pair", 2, patience=math.inf)

    async def main():
        hung = asyncio.create_task(policy.play(lambda chat: asyncio.sleep(60), seed=0, cohort=cohort))
        sound = asyncio.create_task(policy.play(two_turns, seed=1, cohort=cohort))
        await asyncio.sleep(0.05)
        assert not calls_of(samplers)
        hung.cancel()
        return await sound

    assert asyncio.run(main())[0].turns == 2
