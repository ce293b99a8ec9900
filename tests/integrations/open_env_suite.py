"""Scripted episodes on real OpenEnv servers. test_agent_frameworks.py runs this beside openenv."""

import socket
import sys

import pytest
from recipes.doors import serving
from recipes.interactions import USERS_CODE, Player, Recital, call, saying
from scripted import Scripted, chat_tokenizer

from shoal.recipes import BadInput
from shoal.recipes.grpo import Options
from shoal.recipes.grpo._interaction.survey import survey

pytestmark = pytest.mark.timeout(200)


@pytest.fixture(scope="module")
def player(cluster):
    tokenizer = chat_tokenizer()
    samplers = cluster.spawn(Scripted, 1)(Recital(tokenizer)).pool()

    def player(url, tool, **settings):
        return Player(cluster, samplers, tokenizer, tool, environment=url, **settings)

    return player


@pytest.fixture(scope="module")
def stepped():
    with serving(sys.executable, "stepped", 2) as url:
        yield url


def step(door):
    return call("step", door=door)


def test_rewards_add_up_until_it_is_done_and_a_row_has_one_seed(player, stepped):
    with player(stepped, "step") as play:
        won, again, lost = play(*[saying(step(0), step(2), step(1), prize=prize) for prize in (2, 2, 1)])
    assert (won.reward, won.results, won.episode.turns, lost.reward) == (1.25, ["That is the hall."], 2, 0.25)
    first, same, other = (one.episode.messages[0]["content"] for one in (won, again, lost))
    assert first == same != other
    assert "\n\nThis is house " in first
    assert "prize" not in first


def test_a_bad_or_slow_action_marks_its_episode_alone(player, stepped):
    actions = step(3), call("step", window=1), call("jump"), step(4), step(0)
    with player(stepped, "step", tool_timeout=1) as play:
        raised, invalid, unknown, slow, good = play(*[saying(one, step(2), prize=2) for one in actions])
    assert "that door is painted on" in raised.results[0]
    assert "VALIDATION_ERROR" in invalid.results[0]
    assert "Tool jump not found." in unknown.results[0]
    assert [(one.reward, one.episode.counts["tool_errors"]) for one in (raised, invalid, unknown)] == [
        (1, 1)
    ] * 3
    assert (slow.reward, slow.episode.counts["tool_timeouts"], slow.episode.turns) == (0, 1, 1)
    assert good.reward == 1.25


def test_tools_and_rewards_go_beside_a_server(player, stepped):
    code = {"tools": f"{USERS_CODE / 'functions.py'}:add", "reward": f"{USERS_CODE / 'games.py'}:is_done"}
    with player(stepped, "step", **code) as play:
        done, idle = play(saying(call("add", a=1, b=2), step(2), prize=2), saying())
    assert (done.results, done.reward, idle.reward) == (["3"], 2, 0)


def test_an_mcp_tools_text_and_error_are_shown(player):
    with serving(sys.executable, "tools", 2) as url, player(url, "open_door") as play:
        [played] = play(saying(call("open_door", door=3), call("open_door", door=2), prize=2))
    assert "that door is painted on" in played.results[0]
    assert (played.reward, played.episode.counts) == (1, {"tool_calls": 2, "tool_errors": 1})


def test_a_server_that_dies_fails_its_episodes_by_name(player):
    with serving(sys.executable, "stepped", 2) as url, player(url, "step") as play:
        for problem in saying(step(5)), saying():
            assert play(problem)[0].failure.startswith(f"its session on {url} failed: Connection")


def test_a_url_with_no_server_is_refused():
    with socket.socket() as taken:  # and not listening
        taken.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(BadInput, match=f"cannot use {url} as an OpenEnv server: Failed to connect"):
            survey(Options(environment=url), saying())
