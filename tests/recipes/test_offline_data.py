"""Every format gives the same transitions, and a faulty file is named with its row."""

import base64
import json
import os
import pickle
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from minari.data_collector import EpisodeBuffer

from shoal.recipes import BadInput
from shoal.recipes.offline import Options
from shoal.recipes.offline._data import load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

# With a time limit of 3, these are an episode that times out, one that ends after 2 steps, and another
# time-out. Each has one more observation than it has steps.
SEEN = np.arange(33, dtype="float32").reshape(11, 3) / 100
ROWS = np.array([0, 1, 2, 4, 5, 7, 8, 9])
COLUMNS = {
    "observations": SEEN[ROWS],
    "actions": np.linspace(-2, 1.5, 8, dtype="float32")[:, None],
    "rewards": np.arange(8.0),
    "next_observations": SEEN[ROWS + 1],
    "terminals": np.arange(8) == 4,
    "timeouts": np.isin(np.arange(8), [2, 7]),
}
RETURNS = [3, 7, 18]
RLLIB_NAMES = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def columns(**changes):
    return {name: values for name, values in (COLUMNS | changes).items() if values is not None}


def changed(name, row, value):
    values = COLUMNS[name].astype(float)
    values[row] = value
    return columns(**{name: values})


def write(name, arrays):
    if name.endswith(".npz"):
        np.savez(name, **arrays)
    elif name.endswith(".hdf5"):
        with h5py.File(name, "w") as file:
            file.update(arrays)
    else:
        cells = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in arrays.items()}
        pq.write_table(pa.table(cells), name)
    return name


def read(data, **options):
    return load(Options(**{"data": data, "env": "Pendulum-v1", "time_limit": 3} | options))


def refusal(data, **options):
    with pytest.raises(BadInput) as caught:
        read(data, **options)
    [line] = str(caught.value).splitlines()
    return line


def assert_has_rows(dataset, rows=range(8)):
    expected = columns(timeouts=None, actions=COLUMNS["actions"] / 2, rewards=COLUMNS["rewards"] * 1000 / 15)
    assert dataset.transitions.keys() == expected.keys()
    used = ~COLUMNS["terminals"][rows]
    for name, values in expected.items():
        chosen = used if name == "next_observations" else slice(None)
        np.testing.assert_allclose(dataset.transitions[name][chosen], values[rows][chosen], rtol=1e-6)
    assert dataset.returns.tolist() == RETURNS


every_file = pytest.mark.parametrize("name", ["data.npz", "data.hdf5", "data.parquet"])


@every_file
def test_a_clean_file(name):
    assert_has_rows(read(write(name, COLUMNS)))


@every_file
def test_other_names_letter_case_and_types(name):
    arrays = {
        key.upper(): values.astype(float) for key, values in zip(RLLIB_NAMES, COLUMNS.values(), strict=True)
    }
    arrays |= {"ACTIONS": arrays["ACTIONS"][:, 0], "REWARDS": arrays["REWARDS"][:, None], "other": np.ones(8)}
    assert_has_rows(read(write(name, arrays)))


def test_without_next_observations_the_rows_that_time_out_are_left_out_aloud():
    dataset = read(write("data.hdf5", columns(next_observations=None) | {"infos/qpos": np.zeros(2)}))
    assert_has_rows(dataset, [0, 1, 3, 4, 5, 6])
    assert "2 rows are left out" in dataset.account[-1]


@pytest.mark.parametrize(
    "ends",
    [
        {"dones": COLUMNS["terminals"] | COLUMNS["timeouts"]},
        {"terminals": COLUMNS["terminals"] | COLUMNS["timeouts"]},
        {"terminals": COLUMNS["terminals"]},
        {"episode_starts": np.isin(np.arange(8), [0, 3, 5])},
    ],
    ids=["dones", "terminals at time-outs", "unmarked time-outs", "starts"],
)
def test_without_a_column_of_time_outs_the_time_limit_tells_them(ends):
    dataset = read(write("data.npz", columns(terminals=None, timeouts=None) | ends))
    assert_has_rows(dataset)
    assert "the 2 episodes that reach the limit of 3 steps" in dataset.account[-1]


def test_a_terminal_state_at_the_time_limit_stays_terminal():
    dataset = read(write("data.npz", changed("terminals", 2, 1)))
    assert np.flatnonzero(dataset.transitions["terminals"]).tolist() == [2, 4]


def test_imitations_trajectories_with_their_pickled_infos():
    arrays = {"obs": SEEN, "acts": COLUMNS["actions"], "rews": COLUMNS["rewards"], "terminal": [True] * 3}
    assert_has_rows(read(write("data.npz", arrays | {"indices": [3, 5], "infos": np.array([{}] * 8)})))
    assert "must cut the 8 actions" in refusal(write("bad.npz", arrays | {"indices": [3]}))


def test_d3rlpys_first_layout_marks_every_end():
    ends = COLUMNS["terminals"] | COLUMNS["timeouts"]
    dataset = read(write("data.hdf5", columns(timeouts=None, episode_terminals=ends)), time_limit=None)
    assert_has_rows(dataset)
    # Given no ends of its own, d3rlpy copies the terminal states, so then time-outs are among them.
    assert_has_rows(read(write("data.hdf5", columns(timeouts=None, terminals=ends, episode_terminals=ends))))


def test_d3rlpys_second_layout_has_arrays_for_each_episode():
    arrays = {"num_episodes": 3, "version": "2.1"}
    for number, rows in enumerate(np.split(np.arange(8), [3, 5])):
        arrays |= {f"{name}_{number}": COLUMNS[name][rows] for name in ("observations", "actions", "rewards")}
        arrays[f"terminated_{number}"] = number == 1
    assert_has_rows(read(write("data.hdf5", arrays), time_limit=None), [0, 1, 3, 4, 5, 6])


def flat(name, values, first=0):
    return {name.format(first + index): column for index, column in enumerate(values.T)}


@every_file
@pytest.mark.parametrize(
    "seen",
    [
        {"state": SEEN[ROWS], "next_state": SEEN[ROWS + 1]},
        {"States": SEEN[ROWS], "Next States": SEEN[ROWS + 1]},
        {"s": SEEN[ROWS], "s'": SEEN[ROWS + 1]},
        {"obs": SEEN[ROWS], "nextState": SEEN[ROWS + 1]},
        dict(reversed((flat("obs_{}", SEEN[ROWS]) | flat("next_obs_{}", SEEN[ROWS + 1])).items())),
        flat("observation:{}", SEEN[ROWS], 1) | flat("observation{}_next", SEEN[ROWS + 1], 1),
    ],
    ids=lambda seen: next(iter(seen)),
)
def test_observations_as_people_name_them(name, seen):
    dataset = read(write(name, columns(observations=None, next_observations=None) | seen))
    assert_has_rows(dataset)
    assert "not read" not in "".join(dataset.account)


def test_columns_that_are_not_read_are_listed():
    others = {"state": SEEN[:8], "next_state": SEEN[:8], "steps": 8, "episodes": 3, "reward_0": np.ones(8)}
    dataset = read(write("data.npz", columns(next_observations=None) | others))
    assert_has_rows(dataset, [0, 1, 3, 4, 5, 6])
    assert "  not read: state, next_state, steps, episodes, reward_0" in dataset.account


@every_file
def test_columns_that_the_user_names(name):
    arrays = flat("joint {}", SEEN[ROWS], 9) | dict(zip("zyx", SEEN[ROWS + 1].T, strict=True))
    arrays |= columns(observations=None, next_observations=None, actions=None, Torque=COLUMNS["actions"])
    data = write(name, arrays | {"reward": np.ones(8)})
    given = ["obs=joint *, next_state=z,y,x action=torque", "rewards=rewards"]
    assert_has_rows(read(data, columns=given))
    assert refusal(data, columns=given[1]).endswith("Name it with --columns observations=NAME,NAME...")
    assert "has no column 'w', which --columns names" in refusal(data, columns="obs=w")
    assert "Did you mean 'actions'?" in refusal(data, columns="actoins=w")
    assert "takes ROLE=NAME" in refusal(data, columns="x,y,z")
    assert_has_rows(read(data, columns=[*given, "next_obs="]), [0, 1, 3, 4, 5, 6])


def test_a_numbered_column_that_is_missing():
    seen = dict(zip(["obs_0", "obs_1", "obs_3"], SEEN[ROWS].T, strict=True))
    assert "none like it with the number 2" in refusal(write("data.npz", columns(observations=None) | seen))


def test_the_parts_of_a_folder_are_in_the_order_of_their_numbers():
    os.mkdir("set")
    for name, rows in ("set/part-9.parquet", slice(4)), ("set/part-10.parquet", slice(4, 8)):
        write(name, {key: values[rows] for key, values in columns(next_observations=None).items()})
    assert_has_rows(read("set"), [0, 1, 3, 4, 5, 6])


def test_interleaved_episodes_are_followed_by_their_ids():
    order = np.array([0, 3, 5, 1, 6, 4, 2, 7])
    arrays = columns(next_observations=None, eps_id=np.array(list("aaabbccc")))
    dataset = read(write("data.parquet", {name: values[order] for name, values in arrays.items()}))
    assert_has_rows(dataset, [0, 3, 5, 1, 6, 4])


def test_a_folder_of_parquet_files():
    os.makedirs("set/more")
    for name, rows in (
        ("set/1.parquet", slice(5)),
        ("set/2.parquet", slice(0)),
        ("set/more/3.pq", slice(5, 8)),
    ):
        write(name, {key: values[rows] for key, values in COLUMNS.items()})
    assert_has_rows(read("set"))
    write("set/more/3.pq", {key: values[5:] for key, values in changed("rewards", 6, np.inf).items()})
    assert refusal("set").startswith("set/more/3.pq, row 1: rewards has inf")
    write("set/more/3.pq", columns(timeouts=None))
    assert refusal("set").startswith("set/more/3.pq has actions, next_observations[3], ")


def test_arrow_tensors():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(COLUMNS["observations"])
    assert_has_rows(read(write("data.parquet", columns(observations=tensors))))


def packed(value, protocol=4):
    return base64.b64encode(pa.compress(pickle.dumps(value, protocol), "lz4")).decode()


@pytest.mark.parametrize("protocol", [4, 5])
def test_observations_that_rllib_compressed(protocol):
    cells = [packed(row, protocol) for row in COLUMNS["observations"]]
    assert_has_rows(read(write("data.parquet", columns(observations=cells))))


def test_a_compressed_cell_runs_no_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    cells = [packed(row) for row in COLUMNS["observations"][:7]] + [packed(MakesAFolder())]
    assert refusal(write("data.parquet", columns(observations=cells))).startswith("data.parquet, row 7: ")
    assert not os.path.exists("made")


class Keyed(gymnasium.Env):
    def __init__(self, actions=None):
        self.observation_space = Dict([("z", Box(-1, 1, (1,))), ("a", Box(-1, 1, (2,)))])
        self.action_space = Box(-2, 2, (1,)) if actions is None else actions


@pytest.fixture
def register(monkeypatch):
    def register(limit=3, **arguments):
        spec = gymnasium.envs.registration.EnvSpec(
            "Keyed-v0", Keyed, max_episode_steps=limit, kwargs=arguments
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return register


def write_minari(arrays=COLUMNS, shape=lambda seen: seen, **about):
    episodes = [
        EpisodeBuffer(
            observations=shape(seen),
            actions=arrays["actions"][rows],
            rewards=arrays["rewards"][rows],
            terminations=arrays["terminals"][rows],
            truncations=arrays["timeouts"][rows],
        )
        for rows, seen in zip(np.split(np.arange(8), [3, 5]), np.split(SEEN, [4, 7]), strict=True)
    ]
    minari.create_dataset_from_buffers("mine/play-v0", episodes, **about or {"env": "Pendulum-v1"})
    return "mine/play-v0"


@pytest.mark.parametrize("place", ["", "minari/{}", "minari/{}/data", "minari/{}/data/main_data.hdf5"])
def test_a_minari_data_set_by_id_or_path_names_its_environment(place):
    dataset = read((place or "{}").format(write_minari()), env=None)
    assert_has_rows(dataset)
    assert dataset.env.spec.id == "Pendulum-v1"


@pytest.mark.parametrize("entry", ["os:mkdir", "gymnasium.envs.registration:make"])
@pytest.mark.parametrize("place", ["env_spec", "eval_env_spec", "a wrapper", "in place of the spaces"])
def test_a_minari_data_set_runs_no_code(place, entry):
    path = Path("minari", data := write_minari(), "data/metadata.json")
    metadata = json.loads(path.read_text())
    spec, call = json.loads(metadata["env_spec"]), {"entry_point": entry, "kwargs": {"path": "made"}}
    spec |= {"additional_wrappers": [call | {"name": "Mine"}]} if place == "a wrapper" else call
    metadata[place if place.endswith("spec") else "env_spec"] = json.dumps(spec)
    if lacks_spaces := place.endswith("spaces"):
        del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    assert f"would run {entry}" in refusal(data, env=None)
    if not lacks_spaces:
        assert_has_rows(read(data))
    assert not os.path.exists("made")


def test_a_minari_environment_whose_package_is_missing():
    path = Path("minari", data := write_minari(), "data/metadata.json")
    path.write_text(path.read_text().replace("gymnasium.envs.classic_control", "minigrid.absent"))
    assert refusal(data, env=None).startswith(f"{data} is evaluated in Pendulum-v1, which is not installed: ")


def test_dict_observations_are_joined_as_the_policy_joins_them(register):
    def keyed(seen):
        return {"a": seen[..., 1:], "z": seen[..., :1]}

    data = write_minari(
        shape=keyed, observation_space=Keyed().observation_space, action_space=Box(-2, 2, (1,))
    )
    dataset = read(data, env=register())
    seen = [dataset.env.spaces.flatten(keyed(row)) for row in COLUMNS["observations"]]
    np.testing.assert_array_equal(dataset.transitions["observations"], seen)


def test_faults_in_minari_data():
    assert "minari download mine/play-v0" in refusal("mine/play-v0")
    data = write_minari(changed("rewards", 6, np.nan))
    assert refusal(data).startswith("mine/play-v0, episode 2, step 1: rewards has nan")
    with open(f"minari/{data}/data/metadata.json", "w") as file:
        json.dump({}, file)
    assert refusal(data).startswith("cannot read mine/play-v0 as a Minari data set")


@every_file
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (changed("observations", 5, np.nan), ", row 5: observations has nan"),
        (changed("rewards", [3, 6], 1e300), ", row 3 (the first of 2 such rows): rewards has 1e+300"),
        (changed("actions", 1, 2.5), ", row 1: the action has 2.5, outside the bounds -2 to 2"),
        (changed("terminals", 7, 0.5), ", row 7: terminals has 0.5, not true or false"),
        (
            columns(observations=np.ones((8, 4))),
            ": each row of observations has 4 numbers, but Pendulum-v1 has 3",
        ),
        (columns(actions=np.ones((8, 2))), ": each row of actions has 2 numbers, but Pendulum-v1 has 1"),
        (columns(rewards=None), " has no column 'rewards'"),
        (
            columns(terminals=None, timeouts=None, next_observations=None),
            " has no column that says how episodes",
        ),
        (columns(Obs=SEEN[ROWS]), " has both "),
        ({name: values[:0] for name, values in COLUMNS.items()}, " has no rows"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(name, arrays, message):
    assert refusal(write(name, arrays)).startswith(name + message)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("a.npz", columns(rewards=np.ones(7)), "a.npz has columns of different lengths: 8 observations, 8"),
        ("a.npz", columns(rewards=np.array(list("abcdefgh"))), "a.npz: rewards must be numbers"),
        ("a.npz", columns(rewards=np.array([{}] * 8)), "cannot read a.npz as npz: Object arrays"),
        ("a.npz", columns(next_observations=None, timeouts=np.ones(8), terminals=None), "a.npz: no row has"),
        ("a.pq", columns(rewards=[0, 1, None, 3, 4, 5, 6, 7]), "a.pq, row 2: 'rewards' has a missing value"),
        ("a.pq", columns(observations=[[0, 0, 0]] * 7 + [[0, None, 0]]), "a.pq, row 7: 'observations' has a"),
        (
            "a.pq",
            columns(observations=[[0, 0]] + [[0, 0, 0]] * 7),
            "a.pq, row 0: 'observations' does not have 3",
        ),
    ],
)
def test_faults_that_only_some_formats_can_have(name, arrays, message):
    assert refusal(write(name, arrays)).startswith(message)


@every_file
def test_empty_and_cut_files(name):
    os.truncate(write(name, COLUMNS), 300)
    assert refusal(name).startswith(f"cannot read {name} as ")
    os.truncate(name, 0)
    assert refusal(name) == f"{name} is empty"


def test_what_is_not_data():
    os.mkdir("folder")
    assert refusal("folder").startswith("folder holds no parquet files")
    assert refusal("absent") == "absent does not exist"
    assert refusal(write("data.pkl", COLUMNS)).startswith("cannot tell the format of data.pkl")


def test_actions_may_be_clipped_or_already_scaled():
    data = write("data.npz", COLUMNS)
    assert "outside the bounds -1 to 1" in refusal(data, unit_actions=True)
    actions = read(data, unit_actions=True, clip_actions=True).transitions["actions"]
    assert actions[:, 0].tolist() == [-1, -1, -1, -0.5, 0, 0.5, 1, 1]


@pytest.mark.parametrize("others", [{}, {"eps_id": np.zeros(40), "action_logp": np.zeros(40)}])
def test_actions_that_seem_scaled_are_not_guessed_at(others):
    arrays = {name: np.concatenate([values] * 5) for name, values in COLUMNS.items()} | others
    actions = np.linspace(-0.9, 0.9, 40) if others else np.linspace(-3, 3, 40).clip(-1, 1)
    data = write("data.npz", arrays | {"actions": actions})
    assert "add --unit-actions. If not, add --no-unit-actions" in refusal(data)
    for answer, expected in (True, actions), (False, actions / 2):
        assert read(data, unit_actions=answer).transitions["actions"][:, 0] == pytest.approx(
            expected, abs=1e-6
        )


def test_discrete_actions_are_counted_from_the_first(register):
    env = register(actions=Discrete(3, start=-1))
    dataset = read(write("data.npz", columns(actions=np.arange(8) % 3 - 1)), env=env)
    assert dataset.transitions["actions"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert dataset.env.spaces.to_env(np.arange(3)).tolist() == [-1, 0, 1]
    for action in 2, -2, 0.5:
        message = refusal(write("data.npz", columns(actions=np.array([0] * 7 + [action]))), env=env)
        assert (
            message == f"data.npz, row 7: the action is {action}, but {env}'s are the whole numbers -1 to 1"
        )


def test_rewards_are_scaled_and_then_shifted():
    rewards = read(write("data.npz", COLUMNS), reward_scale=2, reward_shift=-1).transitions["rewards"]
    assert rewards.tolist() == [-1, 1, 3, 5, 7, 9, 11, 13]
    equal_returns = np.array([1, 1, 1, 1, 2, 1, 1, 1])
    rewards = read(write("data.npz", columns(rewards=equal_returns))).transitions["rewards"]
    assert rewards.tolist() == equal_returns.tolist()


def test_environments_that_do_not_fit(register):
    data = write("data.npz", COLUMNS)
    assert "Give --env" in refusal(data, env=None)
    assert "Did you mean: `Pendulum`?" in refusal(data, env="Pendulm-v1")
    assert "cannot make the environment absent:Thing-v0" in refusal(data, env="absent:Thing-v0")
    assert "observations are Discrete" in refusal(data, env="FrozenLake-v1")
    assert "Give --time-limit" in refusal(data, env=register(limit=None), time_limit=None)
    for actions in MultiBinary(2), Box(-np.inf, np.inf, (1,)):
        assert "not Discrete or a bounded Box" in refusal(data, env=register(actions=actions))


def test_the_built_in_data_is_of_mixed_quality():
    dataset = load(Options())
    assert not dataset.transitions["terminals"].any()
    poor, middling, good = np.quantile(dataset.returns, [0.25, 0.5, 0.9])
    assert poor < -1000 < -200 < good
    assert middling < -500
