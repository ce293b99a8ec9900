"""Each row gets its true successor and each episode its true end, in whatever order real play was saved."""

import functools

import gymnasium
import numpy as np
import pandas as pd
import pytest

from shoal.recipes import BadInput
from shoal.recipes.offline import Options
from shoal.recipes.offline._data import load

both_envs = pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def play(name, limit=None):
    """Random play of about 1,200 steps. Pendulum's episodes all time out, and CartPole's end early."""
    env, rows, episode = gymnasium.make(name, max_episode_steps=limit), [], 0
    env.action_space.seed(0)
    while len(rows) < 1200:
        (seen, _), step, done = env.reset(seed=episode), 0, False
        while not done:
            following, reward, terminal, timed_out, _ = env.step(action := env.action_space.sample())
            done = terminal or timed_out
            rows.append((episode, step, seen, np.ravel(action), reward, following, terminal, timed_out, done))
            seen, step = following, step + 1
        episode += 1
    names = "episode step obs action reward next_obs terminated truncated done"
    return pd.DataFrame(rows, columns=names.split())


def shuffled(rows):
    return rows.sample(frac=1, random_state=0)


def interleaved(rows):
    """As three environments that step together write them."""
    turns = rows.groupby(rows.episode % 3).cumcount()
    return rows.iloc[np.argsort(turns, kind="stable")]


def read(env, rows, names, index=False, **options):
    rows[["obs", "action", "reward", *names.split()]].to_parquet("play.parquet", index=index)
    return load(Options(data="play.parquet", env=env, **options))


def assert_is_right(dataset, rows, kept=None):
    """`kept` are the rows to train on. By default, those that need no next observation of their own."""
    returns = rows.groupby("episode").reward.sum()
    assert sorted(dataset.returns) == pytest.approx(sorted(returns), rel=1e-5)
    kept = rows[rows.terminated | ~rows.truncated] if kept is None else kept
    found, going = dataset.transitions, ~kept.terminated.to_numpy()
    np.testing.assert_array_equal(found["observations"], np.stack(kept.obs))
    np.testing.assert_array_equal(found["terminals"], ~going)
    np.testing.assert_array_equal(found["next_observations"][going], np.stack(kept.next_obs)[going])


@both_envs
@pytest.mark.parametrize(
    ("arrange", "names"),
    [
        (pd.DataFrame.copy, "done"),
        (pd.DataFrame.copy, "step done"),
        (interleaved, "episode done"),
        (interleaved, "episode terminated truncated"),
        (shuffled, "episode step done"),
        (shuffled, "episode step terminated"),
    ],
)
def test_rows_are_put_in_order_where_columns_allow_it(env, arrange, names):
    rows = arrange(play(env))
    assert_is_right(read(env, rows, names), rows)


@both_envs
def test_the_index_of_a_shuffled_data_frame_puts_it_in_order(env):
    rows = shuffled(play(env))
    assert_is_right(read(env, rows, "done", index=True), rows)
    rows[["reward", "done"]].assign(obs=rows.obs.map(list), action=rows.action).to_csv("play.csv")
    assert_is_right(load(Options(data="play.csv", env=env)), rows)


@both_envs
def test_environments_that_each_count_their_own_episodes(env):
    rows = interleaved(play(env))
    logged = rows.assign(env_id=rows.episode % 3, episode=rows.episode // 3)
    assert_is_right(read(env, logged, "env_id episode done"), rows)


def test_steps_that_were_saved_as_text():
    rows = play("Pendulum-v1")
    rows = rows.assign(step=rows.step.astype(str)).sort_values(["episode", "step"])
    assert_is_right(read("Pendulum-v1", rows, "episode step done"), rows)


@both_envs
def test_a_sample_of_rows_keeps_only_those_whose_next_step_is_in_it(env):
    rows = shuffled(play(env))[:500]
    kept = rows[rows.terminated | ((rows.index + 1).isin(rows.index) & ~rows.done)]
    assert_is_right(read(env, rows, "episode step terminated truncated"), rows, kept)


@pytest.mark.parametrize("names", ["done", "episode done"])
def test_rows_that_are_sorted_by_their_actions_are_refused(names):
    rows = play("CartPole-v1")
    with pytest.raises(BadInput, match="do not follow each other"):
        read("CartPole-v1", rows.iloc[np.argsort(np.concatenate(rows.action), kind="stable")], names)


def test_times_put_rows_in_order_and_durations_do_not():
    rows = play(env := "Pendulum-v1")
    timed = shuffled(rows.assign(time=pd.Timestamp("2024-01-02") + pd.to_timedelta(rows.index * 50, "ms")))
    assert_is_right(read(env, timed, "time done"), timed)
    dataset = read(env, rows.assign(time=np.random.default_rng(0).random(len(rows))), "episode time done")
    assert_is_right(dataset, rows)
    assert "  not read: time" in dataset.account


@both_envs
@pytest.mark.parametrize(
    ("arrange", "names"),
    [
        (shuffled, "done"),
        (shuffled, "terminated truncated"),
        (shuffled, "episode"),
        (shuffled, "episode done"),
        (shuffled, "episode index done"),
        (shuffled, "step done"),
        (interleaved, "done"),
        (interleaved, "step done"),
    ],
)
def test_rows_that_plainly_do_not_follow_each_other_are_refused(env, arrange, names):
    rows = arrange(play(env)).assign(index=range(len(play(env))))
    with pytest.raises(BadInput, match=r"its rows do not follow each other.*--in-order"):
        read(env, rows, names)


@pytest.mark.parametrize(
    "arrange",
    [lambda rows: rows[::-1], lambda rows: rows.assign(done=rows.step == 0)],
    ids=["newest first", "ends marked a row late"],
)
def test_ends_that_come_after_the_reset_are_refused(arrange):
    with pytest.raises(BadInput, match="a row late"):
        read("Pendulum-v1", arrange(play("Pendulum-v1")), "done")


def test_two_environments_that_take_turns_are_refused_even_if_their_ends_look_regular():
    rows = play("Pendulum-v1")
    rows = rows.iloc[np.lexsort((rows.episode, rows.step, rows.episode // 2))]
    with pytest.raises(BadInput, match="interleaved"):
        read("Pendulum-v1", rows.assign(done=rows.done & (rows.episode % 2 == 1)), "done")


def test_a_gait_is_not_taken_for_environments_that_take_turns():
    phase = np.arange(1201) * 2 * np.pi / 12
    seen = np.stack([np.cos(phase), np.sin(phase), np.cos(phase + 1)], 1, dtype=np.float32)
    rows = play("Pendulum-v1").assign(obs=list(seen[:-1]), next_obs=list(seen[1:]))
    assert_is_right(read("Pendulum-v1", rows, "terminated"), rows)


def test_observations_that_jump_about_are_in_order_if_the_ends_or_the_user_say_so():
    for env, options in ("Pendulum-v1", {}), ("CartPole-v1", {"in_order": True}):
        seen = np.random.default_rng(0).random((len(play(env)) + 1, len(play(env).obs[0])), np.float32)
        rows = play(env).assign(obs=list(seen[:-1]), next_obs=list(seen[1:]))
        assert_is_right(read(env, rows, "done", **options), rows)


@both_envs
@pytest.mark.parametrize("arrange", [shuffled, interleaved])
def test_next_observations_link_rows_into_their_episodes(env, arrange):
    rows = arrange(play(env))
    assert_is_right(read(env, rows, "next_obs done"), rows, rows)


def test_a_sample_of_a_replay_buffer_has_no_returns():
    rows = shuffled(play("Pendulum-v1"))[:600]
    dataset = read("Pendulum-v1", rows, "next_obs terminated truncated")
    assert len(dataset.returns) == 0
    assert np.ptp(dataset.transitions["rewards"]) * 200 == pytest.approx(1000)
    np.testing.assert_array_equal(dataset.transitions["next_observations"], np.stack(rows.next_obs))


def test_a_row_whose_next_step_is_missing_is_left_out():
    rows = play("Pendulum-v1").drop([50, 51, 700])
    kept = rows[~rows.done].drop([49, 699])
    assert_is_right(read("Pendulum-v1", rows, "episode step done"), rows, kept)


@both_envs
@pytest.mark.parametrize("names", ["episode", "step", "next_obs"])
def test_ends_that_no_flag_marks(env, names):
    """The file's last row may be anywhere in an episode, so it is not taken for a terminal state."""
    rows = play(env).copy()
    rows.loc[len(rows) - 1, ["terminated", "truncated"]] = False, True
    assert_is_right(read(env, rows, names), rows, rows if names == "next_obs" else None)


@pytest.mark.parametrize(("env", "limit"), [("Pendulum-v1", 50), ("Pendulum-v1", 300), ("CartPole-v1", 25)])
@pytest.mark.parametrize("names", ["done", "next_obs done"])
def test_data_that_was_recorded_with_another_time_limit(env, limit, names):
    rows = play(env, limit)
    rows = rows.assign(terminated=rows.terminated & ~rows.truncated)  # one flag cannot say that it was both
    dataset = read(env, rows, names)
    assert_is_right(dataset, rows, rows if "next_obs" in names else None)
    assert f"that reach {limit} steps" in "".join(dataset.account)


@pytest.mark.parametrize("names", ["terminated", "next_obs terminated"])
def test_time_outs_that_no_flag_marks_are_cut_at_the_limit(names):
    rows = play("Pendulum-v1")
    marked = rows.assign(terminated=rows.index % 400 == 399)
    assert_is_right(read("Pendulum-v1", marked, names), rows, rows if "next_obs" in names else None)


def test_ends_of_equal_length_stay_terminal_with_a_reward_of_their_own_or_a_given_limit():
    rows = play("Pendulum-v1", 50)
    rows = rows.assign(terminated=rows.done)
    assert_is_right(read("Pendulum-v1", rows, "done", time_limit=200), rows)
    rows = rows.assign(reward=rows.done * 1.0)
    assert_is_right(read("Pendulum-v1", rows, "done"), rows)
