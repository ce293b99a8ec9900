"""RLlib's files of whole episodes give what the environment saw. rllib_files/record.py had them written."""

import os
import pickle
import shutil
from pathlib import Path

import gymnasium
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict

from shoal.recipes import BadInput
from shoal.recipes.offline import Options
from shoal.recipes.offline._data import load

FILES = Path(__file__).with_name("rllib_files")
[WHOLE] = (FILES / "whole").rglob("*.parquet")
SCALED = {"unit_actions": True, "clip_actions": True}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Keyed(gymnasium.Env):
    observation_space = Dict([("z", Box(-1, 1, (1,))), ("a", Box(-1, 1, (2,)))])
    action_space = Box(-2, 2, (1,))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


PICKLED = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": pickle.dumps(MakesAFolder())}


def read(data, env="Pendulum-v1", **options):
    return load(Options(data=data, env=env, reward_scale=1, **options))


def refusal(data, **options):
    with pytest.raises(BadInput) as caught:
        read(data, **options)
    return str(caught.value)


def assert_is_what_happened(dataset, name):
    found = dataset.transitions | {"actions": dataset.env.spaces.to_env(dataset.transitions["actions"])}
    for role, values in np.load(FILES / f"{name}.npz").items():
        np.testing.assert_allclose(found[role], values, atol=1e-6, err_msg=role)


def write(cells, name="data.parquet"):
    pq.write_table(pa.table({"item": cells}), name)
    return name


def with_the_second(change):
    """A file in which that episode's state has been changed in place, or replaced."""
    cells = pq.read_table(WHOLE)["item"].to_pylist()
    state = msgpack.unpackb(cells[1])
    cells[1] = change(state) or msgpack.packb(state)
    return write(cells)


@pytest.mark.parametrize("data", [FILES / "whole", WHOLE], ids=["folder", "file"])
def test_whole_episodes_that_time_out(data):
    dataset = read(data, **SCALED)
    assert_is_what_happened(dataset, "whole")
    assert dataset.returns == pytest.approx(np.load(FILES / "whole.npz")["rewards"].reshape(3, 4).sum(1))


@pytest.mark.parametrize("kind", [pa.large_binary(), pa.binary_view()])
def test_a_file_that_was_saved_again_with_another_column(kind):
    pq.write_table(pa.table({"n": [1, 2, 3], "item": pq.read_table(WHOLE)["item"].cast(kind)}), "data.pq")
    assert_is_what_happened(read("data.pq", **SCALED), "whole")


def test_transitions_may_have_a_column_called_item():
    columns = {name: values.tolist() for name, values in np.load(FILES / "whole.npz").items()}
    pq.write_table(pa.table(columns | {"item": [b"x"] * 12}), "data.pq")
    assert_is_what_happened(read("data.pq"), "whole")


def test_the_units_of_a_policys_actions_are_not_guessed_at():
    assert "Add --unit-actions --clip-actions, or --no-unit-actions" in refusal(WHOLE)


def test_pieces_are_joined_without_their_lookback_and_repeats_count_once():
    cells = [cell for file in (FILES / "pieces").rglob("*.parquet") for cell in pq.read_table(file)["item"]]
    states = [msgpack.unpackb(cell) for cell in {cell.as_py() for cell in cells}]
    assert len(states) < len(cells)
    assert any(state["actions"]["lookback"] for state in states)

    dataset = read(FILES / "pieces", "CartPole-v1")
    assert_is_what_happened(dataset, "pieces")
    assert dataset.transitions["terminals"].any()
    assert len(dataset.returns) == len({state["id_"] for state in states}) < len(states)


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        (lambda state: state.update(custom_data={"saved": "again"}), 12),
        (lambda state: state.update(t_started=4, t=4, rewards=state["rewards"] | {"lookback": 4}), 12),
        (lambda state: state.update(id_="another"), 16),
        (lambda state: state.update(t_started=4, t=8), 16),
        (lambda state: state["rewards"].update(data=[1, 2, 3, 4]), 16),
    ],
    ids=["metadata", "only a lookback", "id", "steps", "data"],
)
def test_a_repeat_has_the_same_id_steps_and_data(change, rows):
    changed = pq.read_table(with_the_second(change))["item"][1].as_py()
    data = write([*pq.read_table(WHOLE)["item"].to_pylist(), changed])
    assert len(read(data, **SCALED).transitions["rewards"]) == rows


def test_dict_observations_in_lists_and_in_arrays(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Keyed-v0", Keyed, max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    dataset = read(FILES / "keyed", spec.id)
    assert_is_what_happened(dataset, "keyed")
    assert dataset.returns.tolist() == [3, 7]


def test_pickled_infos_are_passed_over():
    data = with_the_second(lambda state: state["infos"].update(data=PICKLED))
    assert_is_what_happened(read(data, **SCALED), "whole")
    assert not os.path.exists("made")


def test_episodes_that_ray_pickled_are_refused():
    from ray.data.extensions import ArrowPythonObjectArray

    data = write(ArrowPythonObjectArray.from_objects([MakesAFolder()]))
    assert refusal(data).startswith("data.parquet, row 0 is pickled")
    assert not os.path.exists("made")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["observations"].update(data=PICKLED), "its observations are not all numbers"),
        (lambda state: state["rewards"].update(data=[0, None, 0, 0]), "its rewards are not all numbers"),
        (lambda state: state["rewards"].update(data=[0, 0, np.nan, 0]), ", step 2: rewards has nan"),
        (lambda state: state["observations"].update(lookback=1), "lacks its last observation"),
        (lambda state: state["actions"].update(lookback=1), "4 rewards, and actions of the shape (3, 1)"),
        (lambda state: state["observations"].update(data=[[0]] * 5), "shape (1,), and earlier ones (3,)"),
        (lambda state: state.update(t=0), "4 rewards, but no steps from t_started=0 to t=0"),
        (lambda state: state.update(t_started=9), "4 rewards, but no steps from t_started=9 to t=4"),
        (lambda state: state.update(t=0, rewards=state["rewards"] | {"lookback": 4}), "steps are lookback"),
        (lambda state: state.update(agent_episodes=[]), "is an episode of several agents"),
        (lambda state: state.clear(), "it has no 'observations'"),
        (lambda state: msgpack.packb(state)[:-9], "incomplete input"),
    ],
)
def test_a_faulty_episode_is_named(change, message):
    refused = refusal(with_the_second(change), **SCALED)
    assert "data.parquet, row 1" in refused
    assert message in refused
    assert not os.path.exists("made")


def test_files_that_hold_no_episodes():
    assert refusal(write(pa.array([], pa.binary()))) == "data.parquet has no rows"
    assert refusal(write(pa.array([None], pa.binary()))) == "data.parquet, row 0: 'item' has a missing value"
    shutil.copy(WHOLE, "data.parquet")
    pq.write_table(pa.table({"rewards": [0]}), "other.parquet")
    assert refusal(".").startswith("other.parquet does not hold RLlib's episodes")
