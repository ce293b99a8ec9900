"""`shoal grpo` with --tools, --environment and --agent: it learns, stops or refuses."""

import resource
import sys

import numpy as np
import pytest
from recipes.conftest import lines_of
from recipes.doors import DOORS, arguments, assert_learnt, train
from recipes.interactions import USERS_CODE

import shoal
from shoal._cli import main
from shoal.recipes import BadInput
from shoal.recipes.grpo import _plan, _roles
from shoal.recipes.grpo._episodes.failures import EpisodeFailures
from shoal.recipes.grpo._interaction import survey
from shoal.recipes.grpo._rewards.scores import Scores

MISTAKES = USERS_CODE / "mistakes.py"
WAYS = {
    "tools": [f"--tools={DOORS}:open_door", f"--reward={DOORS}:found", "--max-turns=2"],
    "environment": [f"--environment={DOORS}:Doors", "--max-turns=2"],
    "agent": [f"--agent={DOORS}:with_openai"],
}


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Gives the command's error, which must come before a model is loaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_roles, "spawn_models", lambda *_: pytest.fail("a model was loaded"))

    def refused(*flags):
        words = arguments(tmp_path, *flags)
        capsys.readouterr()
        assert main(words) == 2
        assert not (tmp_path / "out").exists()
        said = capsys.readouterr().err
        assert "Traceback" not in said
        return said

    return refused


@pytest.mark.timeout(300)
def test_an_agent_on_openais_client_learns_through_loopback(tmp_path):
    train(tmp_path, f"--agent={DOORS}:telling_its_way", "--tool-workers=1")
    assert_learnt(tmp_path)
    assert {way.name.split()[2] for way in tmp_path.glob("from *")} == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("way", ["tools", "environment"])
def test_the_other_ways_learn(tmp_path, way):
    train(tmp_path, *WAYS[way])
    assert_learnt(tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_an_environment_without_rows_learns_and_resumes_exactly(tmp_path):
    def weights(name, *runs):
        (folder := tmp_path / name).mkdir()
        for flags in runs:
            train(folder, f"--environment={DOORS}:OwnDoors", "--max-turns=2", *flags, has_rows=False)
        assert_learnt(folder)
        return (folder / "out/model/model.safetensors").read_bytes()

    assert weights("whole", []) == weights("resumed", ["--steps=3", "--checkpoint-every=3"], ["--resume"])


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_more_agents_are_open_than_the_soft_limit_on_files_allows(tmp_path, request):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    said = train(tmp_path, *WAYS["agent"], "--steps=1", "--prompts=20", "--tool-workers=1")
    assert "Too many open files" not in said
    assert [step["episode_failures"] for step in lines_of(tmp_path / "out/metrics.jsonl", "reward")] == [0]


@pytest.mark.timeout(150)
@pytest.mark.parametrize("way", WAYS)
def test_a_dry_run(tmp_path, capsys, way):
    assert main(arguments(tmp_path, *WAYS[way], "--dry-run", "--tool-workers=1")) == 0
    said = capsys.readouterr().out
    assert "\n  tool[0] on " in said
    assert ('"name": "open_door"' in said) == (way != "agent")
    assert ("Game 0. There are two doors." in said) == (way == "environment")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "name", "said"),
    [
        ("tools", "no_hint", "has no function, class or list 'no_hint'. Did you mean 'no_hints'?"),
        ("tools", "no_hints", "the tool no_hints to the model: Argument door is missing a type hint"),
        ("tools", "no_docstring", "because it has no docstring"),
        ("tools", "no_args", "has no description for the argument 'door'"),
        ("tools", "Helper", "must be a function or a list of them. For a class, use --environment"),
        ("environment", "NoReset", "NoReset has no method reset(self, **row)"),
        ("environment", "NoReward", "Add get_reward() to NoReward, or give --reward"),
        ("environment", "NeedsArgument", "cannot make one: TypeError: NeedsArgument.__init__() missing"),
        ("environment", "Helper", "Begin a method's name with _ if it is no tool"),
        ("environment", "OtherColumn", "line 1: TypeError: OtherColumn.reset() missing 1 required"),
        ("environment", "Crashes", "ended its process with status 7"),
        ("agent", "no_keys", "has no function 'no_keys'. Did you mean 'no_key'?"),
        ("agent", "no_key", "must take (row, base_url, api_key)"),
    ],
    ids=lambda value: value if " " not in value else "",
)
def test_a_mistake_is_named(refused, monkeypatch, flag, name, said):
    if name in ("no_hints", "no_docstring", "no_args", "Helper", "OtherColumn"):
        monkeypatch.setattr(sys, "path", sys.path.copy())
        monkeypatch.setattr(_plan, "survey", survey._survey_here)  # its own process would import torch again
    assert said in refused(f"--{flag}={MISTAKES}:{name}", *[f"--reward={DOORS}:found"] * (flag == "tools"))


def test_a_row_must_name_one_of_several_environments(refused, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(_plan, "survey", survey._survey_here)
    said = refused(f"--environment={DOORS}:HOUSES")
    assert "its 'environment' must be one of 'given', 'own', not None" in said


@pytest.mark.parametrize("way", WAYS)
def test_a_file_that_is_missing_or_cannot_be_imported_is_named(refused, tmp_path, way):
    flags = f"--{way}=mine.py:it", f"--reward={DOORS}:found"
    assert f"--{way}: there is no file mine.py" in refused(*flags)
    (tmp_path / "mine.py").write_text("\nimport no_such_package")
    assert "cannot load mine.py, line 2: ModuleNotFoundError: No module named 'no_such" in refused(*flags)


def test_one_bad_step_stops_no_run_but_several_do():
    def step(failed):
        causes = {(0, copy): "no sandbox" if copy else "no disk" for copy in range(failed)}
        failures.stop_if_most(Scores(np.zeros((1, 8)), episode_failures=causes))

    failures = EpisodeFailures()
    with pytest.raises(BadInput, match="each of the first 8 episodes failed: no disk"):
        step(8)
    failures = EpisodeFailures()
    for failed in 3, 8, 3, 0, 6:
        step(failed)
    with pytest.raises(shoal.Error, match=r"13 of the last 24 .*\n  11 x no sandbox\n  2 x no disk"):
        step(7)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_run_in_which_most_episodes_fail_stops_and_says_why(tmp_path):
    said = train(tmp_path, f"--agent={DOORS}:mostly_fails", code=1)
    assert "33 of the last 34 episodes failed, so the run stops:\n  33 x " in said
    assert (
        f"mostly_fails failed: RuntimeError: the sandbox is down, at {DOORS}:" in said.partition("33 x ")[2]
    )
    assert [step["episode_failures"] for step in lines_of(tmp_path / "out/metrics.jsonl", "reward")] == [16]
