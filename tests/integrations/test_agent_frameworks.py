"""`shoal grpo` with openai-agents, and with OpenEnv's servers."""

import subprocess
from pathlib import Path

import pytest
from frameworks import python_with
from recipes.doors import assert_learnt, serving, train
from recipes.interactions import USERS_CODE

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]


@pytest.fixture
def python(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("FASTMCP_CHECK_FOR_UPDATES", "off")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return python_with("agents")


def test_an_openai_agents_agent_learns(python, tmp_path):
    train(tmp_path, f"--agent={USERS_CODE / 'door_agents.py'}:run", "--staleness=1", python=python)
    assert_learnt(tmp_path)


@pytest.mark.parametrize(("kind", "tool", "sessions"), [("tools", "open_door", 16), ("stepped", "step", 3)])
def test_an_openenv_server_learns(python, tmp_path, kind, tool, sessions):
    with serving(python, kind, sessions) as url:
        said = train(tmp_path, f"--environment={url}", python=python, tool=tool)
    assert f"Tools: {tool}\n" in said
    assert ("episodes wait for one. Raise its max_concurrent_envs" in said) == (sessions < 16)
    assert_learnt(tmp_path)


def test_what_a_server_can_do_to_an_episode(python):
    suite = Path(__file__).with_name("open_env_suite.py")
    subprocess.run([python, "-m", "pytest", "-p", "no:cacheprovider", suite], check=True)


def test_a_dry_run_with_a_server_and_no_rows(python, tmp_path):
    with serving(python, "stepped", 1) as url:
        said = train(tmp_path, f"--environment={url}", "--dry-run", python=python, has_rows=False)
    assert '"name": "step", "description": "Opens a door."' in said
    assert "  | <|im_start|>user\n  | This is house " in said
