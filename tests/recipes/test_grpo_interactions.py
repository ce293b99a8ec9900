"""Episodes with tools, environments and agents, and all that the user's code can do to them."""

import asyncio
import math
import os
import signal
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
from recipes.interactions import USERS_CODE, Player, Recital, call, saying
from scripted import Scripted, chat_tokenizer

FUNCTIONS, GAMES, CLIENTS = (USERS_CODE / f"{name}.py" for name in ("functions", "games", "clients"))
ADD = call("add", a=1, b=2)


@pytest.fixture(scope="module")
def player(cluster):
    """Keeps the last one that it made, for the tests that follow."""
    tokenizer, made = chat_tokenizer(), {}
    samplers = cluster.spawn(Scripted, 1)(Recital(tokenizer)).pool()

    def close():
        while made:
            made.popitem()[1].close()

    def player(**settings):
        if (key := str(settings)) not in made:
            close()
            made[key] = Player(cluster, samplers, tokenizer, **settings)
        return made[key]

    yield player
    close()


@pytest.fixture
def tools(player):
    return player(tools=f"{FUNCTIONS}:PLAIN", reward=f"{FUNCTIONS}:turns", tool_timeout=1)


@pytest.fixture
def mixed(player):
    return player(tools=f"{FUNCTIONS}:MIXED", reward=f"{FUNCTIONS}:turns", tool_timeout=1, tool_workers=1)


@pytest.fixture
def game(player):
    return player(environment=f"{GAMES}:Tally", tool_timeout=1, episode_timeout=3, tool_workers=1)


@pytest.fixture
def agent(player):
    return player(agent=f"{CLIENTS}:plain", episode_timeout=2, tool_workers=1, max_turns=3)


def error(message):
    return str({"error": message})


def killing_its_worker(play, marker, *problems):
    """Once the user's code has written its pid there."""

    async def both():
        playing = asyncio.create_task(play.play(*problems))
        while not marker.exists():
            await asyncio.sleep(0.01)
        os.kill(int(marker.read_text()), signal.SIGKILL)
        return await playing

    return play.run(both())


def test_calls_are_answered_in_order_and_only_the_replies_are_trained_on(tools):
    calls = ADD + call("echo", value={"a": None})
    [played] = tools(saying(calls, "It is 3."))
    assert played.results == ["3", "{'a': None}"]
    assert (played.reward, played.episode.ending) == (4, "stop")  # the reward saw four messages
    assert played.episode.counts == {"tool_calls": 2}
    [trace] = played.episode.traces
    sampled = [token for token, has_loss in zip(trace.tokens, trace.mask, strict=True) if has_loss]
    assert chat_tokenizer().decode(sampled) == f"{calls}<|im_end|>It is 3.<|im_end|>"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (call("fail", how="raise"), "out of paper"),
        (call("fail", how="exit"), "3"),
        (call("add", a=1), "add() missing 1 required positional argument: 'b'"),
        (call("subtract"), "Tool subtract not found."),
        (call("echo", value=[{"type": "image"}]), "The result has an image, and the model gets only text."),
    ],
    ids=["raises", "exits", "arguments", "unknown", "image"],
)
def test_a_calls_error_is_shown_to_the_model_as_trl_does(tools, written, shown):
    [played] = tools(saying(written, ADD))
    assert played.results == [error(shown), "3"]
    assert (played.failure, played.episode.counts) == (None, {"tool_calls": 2, "tool_errors": 1})


def test_content_blocks_stand_for_their_text(tools):
    blocks = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert tools(saying(call("echo", value=blocks) + call("echo", value=[1, 2])))[0].results == [
        "ab",
        "[1, 2]",
    ]


def test_a_malformed_call_ends_its_episode_as_text(tools):
    bad, good = tools(saying("<tool_call>{add: 1}</tool_call>"), saying(ADD))
    assert (bad.episode.turns, bad.reward, bad.episode.counts) == (1, 1, {"malformed_calls": 1})
    assert good.results == ["3"]


def test_a_huge_output_ends_its_episode_which_is_still_rewarded(tools):
    huge, other = tools(saying(call("echo", value="x", times=50_000_000)), saying(ADD))
    assert (huge.episode.ending, huge.reward, huge.failure) == ("overflow", 2, None)
    assert huge.episode.counts == {"tool_calls": 1, "tool_outputs_cut": 1}
    assert huge.episode.traces[0].mask[-1]  # none of the output is in it
    assert huge.results[0].endswith("more characters]")  # but people who read the episode see its start
    assert other.results == ["3"]


@pytest.mark.parametrize(
    ("how", "shown", "count", "told"),
    [
        ("spin", "The call timed out after 1 s.", "tool_timeouts", "The tool fail timed out"),
        ("crash", "The tool crashed.", "tool_crashes", "The tool fail crashed"),
    ],
    ids=["spins", "crashes"],
)
def test_a_tool_that_spins_or_crashes_loses_its_process_and_is_named(tools, capsys, how, shown, count, told):
    replaced = tools.tools.replaced
    bad, *others = tools(saying(call("fail", how=how), ADD), *[saying(ADD, ADD)] * 6)
    assert bad.results == [error(shown), "3"]
    assert bad.episode.counts == {"tool_calls": 2, count: 1}
    assert [(one.results, one.episode.counts) for one in others] == [(["3", "3"], {"tool_calls": 2})] * 6
    assert tools.tools.replaced == replaced + 1
    said = capsys.readouterr().err
    assert told in said
    assert "mishaps.py" in said or how == "crash"
    assert not psutil.pid_exists(int(said.partition("(pid ")[2].partition(")")[0]))


def test_async_tools_overlap_within_a_turn_and_across_episodes(mixed):
    meet = call("meet")  # which returns when three have begun
    assert [one.results for one in mixed(saying(meet * 2), saying(meet))] == [["met", "met"], ["met"]]


def test_an_async_tool_is_cancelled_at_its_deadline_and_its_worker_goes_on(mixed):
    replaced = mixed.tools.replaced
    late, other = mixed(saying(call("nap", seconds=60), ADD), saying(call("fail_async", how="raise")))
    assert late.results == [error("The call timed out after 1 s."), "3"]
    assert other.results == [error("out of paper")]
    assert mixed.tools.replaced == replaced


@pytest.mark.parametrize(
    ("tool", "how", "count"),
    [
        ("fail_async", "crash", "tool_crashes"),
        pytest.param("fail_async", "sleep", "tool_timeouts", marks=pytest.mark.slow),
        ("fail", "sleep", "tool_timeouts"),
    ],
)
def test_only_the_call_that_ended_a_shared_worker_is_blamed(mixed, tool, how, count):
    bad, *others = mixed(saying(call(tool, how=how)), *[saying(call("nap", seconds=0.2))] * 2)
    assert [one.results for one in others] == [["rested"]] * 2
    assert (bad.episode.counts[count], bad.failure) == (1, None)


def test_an_environment_is_reset_with_its_row_and_gives_the_reward(game):
    problem = saying(call("add", amount=2) + call("add", amount=3), start=10, says=" Go!")
    [played] = game(problem)
    assert played.episode.messages[0]["content"] == f"{problem.prompt} Go!"
    assert (played.results, played.reward) == (["12", "15"], 15)


def test_open_episodes_have_an_environment_each_and_later_ones_reuse_them(game):
    problem = saying(call("nap", seconds=0.2), call("add", amount=1), call("describe"), more=1)
    first, second = ([one.results[1:] for one in game(*[problem] * 4)] for _ in range(2))
    assert {total for total, _ in first + second} == {"1"}
    before, after = (dict(one[1].split()[:2] for one in round_) for round_ in (first, second))
    assert len(before) == 4
    assert after == {name: str(int(count) + 1) for name, count in before.items()}
    assert first[0][1].endswith("['more', 'prompt']")


@pytest.mark.parametrize("name", ["reset", "get_reward", "_doubled"])
def test_the_model_cannot_call_what_is_no_tool(game, name):
    assert game(saying(call(name)))[0].results == [error(f"Tool {name} not found.")]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"in_reset": "raise"}, "its environment did not start: ValueError: out of paper, at "),
        ({"says": 7}, "its environment did not start: reset returned 7, not text or None"),
        ({"says": "x" * 9000}, "a prompt of 9,"),
        ({"in_reward": "raise"}, "get_reward failed: ValueError: out of paper, at "),
        ({"in_reward": "text"}, "get_reward failed: it returned 'much', not a finite number"),
        ({"in_reward": "crash"}, "its environment was lost: "),
        ({"in_reset": "sleep"}, "it ran for 3 s"),
    ],
    ids=lambda value: f"{value!s:.25}",
)
def test_an_environment_that_fails_fails_its_episode_alone(game, columns, cause):
    bad, other = game(saying(**columns), saying(call("nap", seconds=0.2), call("add", amount=2)))
    assert bad.failure.startswith(cause)
    assert math.isnan(bad.reward)
    assert (other.failure, other.reward) == (None, 2)


def test_an_episode_whose_environment_is_killed_begins_again(game, tmp_path):
    marker = tmp_path / "pid"
    problem = saying(call("add", amount=2), call("fail", how="wait", marker=str(marker)))
    [played] = killing_its_worker(game, marker, problem)
    assert (played.results, played.reward, played.episode.turns) == (["2", "None"], 2, 3)
    assert (len(played.episode.traces), played.episode.counts) == (1, {"tool_calls": 2, "replays": 1})


@pytest.mark.parametrize("how", ["spin", pytest.param("freeze", marks=pytest.mark.slow)])
def test_a_method_that_hangs_costs_no_other_episode_its_state(player, how):
    game = player(environment=f"{GAMES}:Tally", tool_timeout=1, tool_workers=1)
    replaced = game.tools.replaced
    other = saying(call("add", amount=2), call("nap", seconds=0.3), call("add", amount=2))
    bad, other = game(saying(call("nap", seconds=0.1), call("fail", how=how)), other)
    assert bad.episode.counts["tool_timeouts"] == 1
    assert (other.results, other.reward) == (["2", "None", "4"], 4)
    assert game(saying(call("add", amount=1)))[0].reward == 1
    assert game.tools.replaced > replaced


def test_rewards_get_the_environments_and_add_to_their_own(player):
    play = player(
        environment=f"{GAMES}:Tally", reward=f"{GAMES}:doubled", tools=f"{FUNCTIONS}:echo", tool_workers=1
    )
    one, two = play(
        saying(call("add", amount=1), call("echo", value="hi")), saying(call("add", amount=2), says="!")
    )
    assert (one.reward, two.reward, one.results) == (3, 7, ["1", "hi"])


def test_shrinking_the_pool_fails_no_episode(player):
    play = player(environment=f"{GAMES}:Tally", tool_workers=2)

    async def shrinking():
        playing = asyncio.create_task(
            play.play(*[saying(call("nap", seconds=0.5), call("add", amount=1))] * 4)
        )
        await asyncio.sleep(0.2)
        await play.tools.resize(1)
        return await playing

    assert [one.reward for one in play.run(shrinking())] == [1] * 4


def test_a_row_chooses_among_environments(player):
    play = player(environment=f"{GAMES}:BOTH", tool_workers=1)
    calls = call("ask") + call("add", amount=1)
    quiz, tally = play(saying(calls, environment="quiz"), saying(calls, environment="tally"))
    assert (quiz.results, quiz.reward) == (["['prompt']", error("Tool add not found.")], 0.25)
    assert (tally.results, tally.reward) == ([error("Tool ask not found."), "1"], 1)


def test_an_agents_requests_are_its_episodes_turns(agent):
    two, one = agent(saying("a", "b", turns=2, returns=0.5), saying("c"))
    assert [(x.reward, x.episode.turns, len(x.episode.traces)) for x in (two, one)] == [
        (0.5, 2, 1),
        (1, 1, 1),
    ]
    assert [message["content"] for message in two.episode.messages[1:]] == ["a", "Go on.", "b"]


@pytest.mark.parametrize(
    ("columns", "ending", "cause"),
    [
        ({"mishap": "raise"}, "error", "plain failed: ValueError: out of paper, at "),
        ({"mishap": "exit"}, "error", "plain failed: SystemExit: 3"),
        ({"mishap": "crash"}, "error", "plain ended or froze its process: "),
        ({"mishap": "spin"}, "timeout", "it ran for 2 s"),
        ({"returns": None}, "error", "plain returned None. Return the reward, or give --reward"),
        ({"returns": "1"}, "error", "it returned '1', not a finite number"),
        ({"turns": 0}, "error", "plain had no reply from the policy. Give base_url and api_key to"),
        ({"turns": 4}, "turns", "the episode has had its 3 turns"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_an_agent_that_fails_fails_its_episode_alone(agent, columns, ending, cause):
    bad, *others = agent(saying(**columns), *[saying(turns=3)] * 3)
    assert (bad.episode.ending, cause in bad.failure) == (ending, True), bad.failure
    assert [(one.reward, one.episode.turns) for one in others] == [(1, 3)] * 3


def test_an_agent_whose_worker_is_killed_begins_again(agent, tmp_path):
    marker = tmp_path / "pid"
    [played] = killing_its_worker(agent, marker, saying(turns=2, mishap="wait", marker=str(marker)))
    assert (played.reward, played.episode.turns, played.episode.counts) == (1, 2, {"replays": 1})


def test_on_one_machine_the_endpoint_is_on_loopback_and_needs_an_open_episodes_key(agent, tmp_path):
    agent(saying(tell=str(tmp_path / "told")))
    url, key = (tmp_path / "told").read_text().split()
    listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == urlsplit(url).port] == ["127.0.0.1"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for headers in {}, {"Authorization": f"Bearer {key}"}:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            agent.run(asyncio.to_thread(direct.open, urllib.request.Request(f"{url}/models", None, headers)))


@pytest.mark.slow
def test_an_async_agent_that_blocks_its_loop_fails_alone(player):
    play = player(agent=f"{CLIENTS}:on_the_loop", episode_timeout=2, tool_workers=1)
    bad, other = play(saying(mishap="sleep"), saying(seconds=0.3))
    assert bad.failure
    assert (other.failure, other.reward) == (None, 1)


def test_a_reward_scores_an_agent_that_gives_none_or_runs_out_of_turns(player):
    play = player(agent=f"{CLIENTS}:plain", reward=f"{CLIENTS}:replies", tool_workers=1, max_turns=3)
    played = play(
        saying(turns=2, returns=None), saying(turns=2, returns=0.5), saying(turns=4), saying(example=True)
    )
    assert [one.reward for one in played] == [2, 2.5, 3, 2]


def test_an_agent_passes_by_proxies_and_uploads_no_traces(player, monkeypatch):
    for name in "no_proxy", "NO_PROXY", "OPENAI_AGENTS_DISABLE_TRACING":
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as proxy:  # which refuses
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        [played] = player(agent=f"{CLIENTS}:untraced", tool_workers=1)(saying())
    assert (played.failure, played.reward) == (None, 1)
