"""Which groups each step gets, with real calls that end when the test says so."""

import functools
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from simulated import CRASH, HANG, Echo, Gates, Player

import shoal
from shoal.rollouts import Schedule

_numbers = itertools.count()


@pytest.fixture(scope="module")
def pool(cluster):
    return cluster.spawn(Gates)().pool()


class Groups:
    def __init__(self, pool, schedule):
        self.pool, self.schedule = pool, schedule
        self.futures = {}  # the latest of each group

    def start(self, count, **options):
        numbers = list(itertools.islice(_numbers, count))
        for number in numbers:
            self.schedule.start(functools.partial(self._play, number, **options))
        return numbers

    def finish(self, numbers):
        self.pool.call(Gates.finish)(numbers).result()
        for _ in shoal.as_completed([self.futures[number] for number in numbers]):
            pass

    def crash(self):
        with pytest.raises(shoal.WorkerDied):
            self.pool.call(Gates.crash)().result()

    def _play(self, number, **options):
        self.futures[number] = self.pool.call(Gates.play)(number, **options)
        return self.futures[number]


def until(condition):
    while not condition():
        time.sleep(0.005)


def right_choice(started_at, finished, count, step, size, staleness):
    """The oldest that have finished, if later steps could take the others in time, oldest first."""
    chosen = sorted(finished & started_at.keys())[:count]
    others = sorted(started_at.keys() - set(chosen))
    fits = all(step + 1 + at // size - started_at[number] <= staleness for at, number in enumerate(others))
    return chosen if len(chosen) == count and fits else None


@pytest.mark.parametrize("seed", range(30))
def test_it_keeps_the_bound_drops_nothing_takes_the_oldest_and_waits_only_when_it_must(pool, seed):
    chance = random.Random(seed)
    size, staleness, steps = chance.randint(1, 4), chance.randint(0, 3), 8
    groups = Groups(pool, schedule := Schedule(size, staleness))
    started_at, finished, trained = {}, set(), []

    def finish_some(count):
        numbers = chance.sample(sorted(started_at.keys() - finished), count)
        groups.finish(numbers)
        finished.update(numbers)

    def take(step, count, thread):
        finish_some(chance.randint(0, len(started_at.keys() - finished)))
        waiting = len(finished & started_at.keys())
        assert (schedule.finished, schedule.running) == (waiting, len(started_at) - waiting)
        taking = thread.submit(schedule.take, count)
        while (expected := right_choice(started_at, finished, count, step, size, staleness)) is None:
            time.sleep(0.001)
            assert not taking.done()
            finish_some(1)
        assert taking.result(10) == expected
        assert all(step - started_at.pop(number) <= staleness for number in expected)
        trained.extend(expected)

    with ThreadPoolExecutor(1) as thread:
        try:
            for step in range(steps):
                assert schedule.room == size * (staleness + 1) - len(started_at)
                left = size * (steps - step) - len(started_at)
                started_at |= dict.fromkeys(groups.start(min(schedule.room, left)), step)
                take(step, size, thread)
                while chance.random() < 0.3:  # as DAPO draws more
                    started_at |= dict.fromkeys(groups.start(more := chance.randint(1, size + 1)), step)
                    take(step, more, thread)
                schedule.advance()
        finally:
            groups.finish(list(started_at))  # or a failure would leave the thread waiting
    assert sorted(trained) == sorted(groups.futures)


def test_with_half_the_prompts_ten_times_as_long_and_a_bound_of_1_the_trained_mix_is_the_datas(pool):
    schedule, data = Schedule(4, staleness=1), itertools.cycle([0.002, 0.02])
    long_ones = 0
    for step in range(1, 21):
        for seconds in itertools.islice(data, schedule.room):
            schedule.start(functools.partial(pool.call(Gates.sleep), seconds))
        long_ones += schedule.take().count(0.02)
        schedule.advance()
        assert abs(long_ones - 2 * step) <= 2  # only those of the step ahead can be out of turn
    assert schedule.take().count(0.02) + long_ones == 42


def test_a_step_can_be_taken_in_parts(pool):
    groups = Groups(pool, schedule := Schedule(3))
    first, second, third = groups.start(3)
    groups.finish([third])
    assert schedule.take(1) == [third]
    with pytest.raises(ValueError, match=r"2 groups would grow too stale. Call take\(2\)"):
        schedule.advance()
    groups.finish([first, second])
    assert (schedule.take(2), schedule.room) == ([first, second], 0)


def test_a_take_that_can_never_be_met_fails_at_once(pool):
    groups = Groups(pool, schedule := Schedule(2))
    with pytest.raises(ValueError, match="cannot give 2 groups: 0 are started"):
        schedule.take()
    groups.start(3)
    with pytest.raises(ValueError, match="1 more groups were started than `room` allowed"):
        schedule.take()
    assert (schedule.cancel(), schedule.room) == (3, 2)


def test_a_groups_error_is_raised_without_waiting_for_the_others(pool):
    groups = Groups(pool, schedule := Schedule(2))
    groups.start(1)
    groups.finish(groups.start(1, error=KeyError("no such column")))
    assert schedule.finished == 0
    with pytest.raises(KeyError, match="no such column"):
        schedule.take()
    assert (schedule.replayed, schedule.cancel()) == (0, 2)


def test_a_check_can_end_the_wait_and_loses_no_group(pool, monkeypatch):
    monkeypatch.setattr("shoal.rollouts._schedule._SECONDS_BETWEEN_CHECKS", 0.01)
    checks = itertools.count(1)

    def check():
        if next(checks) == 3:
            raise RuntimeError("no trainers")

    groups = Groups(pool, schedule := Schedule(1, check=check))
    numbers = groups.start(1)
    with pytest.raises(RuntimeError, match="no trainers"):
        schedule.take()
    groups.finish(numbers)
    assert schedule.take() == numbers


@pytest.mark.parametrize("dies_before", ["take", "advance"])
def test_a_dead_workers_group_starts_again_though_no_step_needs_it_yet(pool, dies_before):
    groups = Groups(pool, schedule := Schedule(1, staleness=2))
    first, second, third = groups.start(3)
    groups.finish([first, third])
    if dies_before == "take":
        groups.crash()
    assert schedule.take() == [first]
    if dies_before == "advance":
        groups.crash()
        assert (schedule.finished, schedule.running) == (1, 1)
        schedule.advance()
    assert schedule.replayed == 1
    groups.finish([second])
    assert schedule.take(2) == [second, third]


def test_a_group_that_kills_every_worker_is_given_up(pool, capsys):
    (schedule := Schedule(1)).start(pool.call(Gates.crash))
    with pytest.raises(shoal.WorkerDied, match="lost its worker 4 times"):
        schedule.take()
    assert capsys.readouterr().err.count("Its groups are played again") == 3


def test_a_turn_that_kills_every_sampler_is_not_taken_for_its_players_death(cluster):
    samplers = cluster.spawn(Echo)().pool()
    play = cluster.spawn(Player)(samplers).pool().call(Player.play)
    (schedule := Schedule(1)).start(functools.partial(play, CRASH))
    with pytest.raises(shoal.Error) as raised:
        schedule.take()
    assert schedule.replayed == 0
    assert "One turn has lost its sampler 4 times" in str(raised.value)
    schedule.cancel()


def test_a_key_that_moved_before_the_group_began_is_no_replay(pool):
    with pytest.raises(shoal.WorkerDied):
        pool.call(Gates.crash, key="moved")().result()
    (schedule := Schedule(1)).start(functools.partial(pool.call(Gates.sleep, key="moved"), 0))
    assert (schedule.take(), schedule.replayed) == ([0], 0)


def test_thousands_of_groups_that_all_lose_their_worker_are_each_looked_at_a_few_times(pool, monkeypatch):
    count, looks, done = 3000, itertools.count(), shoal.Future.done
    groups = Groups(pool, schedule := Schedule(count))
    numbers = groups.start(count)
    until(lambda: pool.call(Gates.count_open)().result() == count)
    monkeypatch.setattr(shoal.Future, "done", lambda self: next(looks) >= 0 and done(self))
    with ThreadPoolExecutor(1) as thread:
        taking = thread.submit(schedule.take)
        groups.crash()
        until(lambda: schedule.replayed == count)
        for start in range(0, count, 10):
            pool.call(Gates.finish)(numbers[start : start + 10]).result()
        assert taking.result() == numbers
    assert next(looks) < 50 * count


def test_a_half_started_group_that_is_cancelled_returns_its_slots(cluster, tmp_path):
    samplers = cluster.spawn(Echo, env={"RELEASE": str(tmp_path / "never")})().pool(limit=1)
    play = cluster.spawn(Player)(samplers).pool(limit=1).call(Player.play)
    (schedule := Schedule(1)).start(functools.partial(play, HANG))
    until(lambda: samplers.all(Echo.read)("open").result() == [1])
    assert (schedule.room, schedule.cancel(), schedule.room) == (0, 1, 1)
    schedule.start(functools.partial(play, 7))
    [group] = schedule.take()
    assert [episode.turns for episode in group] == [1, 1]
