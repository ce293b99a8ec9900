"""What the tests of both vLLM samplers ask of a pool. The weights of version N are those of seed N."""

import asyncio
import functools
import time

import pytest
import torch
import transformers
from vllm_models import save

import shoal
from shoal import rollouts
from shoal.rollouts import Request, Sampler

LONG_PROMPT = [*range(100), *range(50)]  # longer than a block of the prefix cache
CLOSE = 2e-3


def save_with_sampling_defaults(model, stops=None):
    """A sampler must not take them."""
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=2, temperature=0.2, repetition_penalty=1.5, min_p=0.3, eos_token_id=stops
    )
    return save(model)


@torch.no_grad()
def log_probs(model, tokens, temperature=1.0, top_p=1.0):
    """Of each token after the first, by a plain forward pass."""
    logits = model(torch.tensor([tokens])).logits[0, :-1] / temperature
    if top_p < 1:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return [0.0, *logits.log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()]


def check_trace(trace, make, **settings):
    """Each sampled token has the probability that the weights of its version give it."""
    for version in set(trace.versions) - {-1}:
        expected = log_probs(make(version), trace.tokens, **settings)
        places = [place for place, its in enumerate(trace.versions) if its == version]
        assert [trace.log_probs[at] for at in places] == pytest.approx(
            [expected[at] for at in places], abs=CLOSE
        ), version


def trace_of(prompt, completion):
    (trace := rollouts.Trace()).extend(prompt, completion)
    return trace


def generate(samplers, *requests):
    return samplers.call(Sampler.generate)(list(requests))


def error_of(call):
    try:
        call.result()
    except shoal.Error as error:
        return error
    return None


async def three_turns(chat, between=None):
    tokens = [3, 14, 15]
    for turn in range(3):
        tokens = [*tokens, *(await chat.complete(tokens, 5)).tokens, 40 + turn, 7]
        if between:
            between(turn)
    return 1.0


def play(samplers, episode=three_turns, copies=3, **settings):
    episodes = asyncio.run(rollouts.Policy(samplers, **settings).play(episode, copies, seed=1))
    assert [(one.error, one.turns, len(one.traces)) for one in episodes] == [(None, 3, 1)] * copies
    return [one.traces[0] for one in episodes]


def equal_weights_give_equal_log_probs(samplers, make, version):
    for settings in {"temperature": 0.6}, {"top_p": 0.8}:
        traces = play(samplers, **settings)
        assert len({tuple(trace.tokens) for trace in traces}) == len(traces)
        for trace in traces:
            assert set(trace.versions) == {-1, version}
            check_trace(trace, make, **settings)


def a_prompt_after_a_push_is_as_in_a_fresh_engine(samplers, make, push):
    request = Request(LONG_PROMPT, 4)
    (before,) = generate(samplers, request).result()
    version = push()
    (after,) = generate(samplers, request).result()
    assert after.versions == [version] * 4
    assert after.log_probs != pytest.approx(before.log_probs, abs=CLOSE)
    check_trace(trace_of(LONG_PROMPT, after), make)


def traces_across_pushes(samplers, push):
    """Of requests that start at different steps, beside some that are cancelled."""
    calls = []
    for seed in range(3):
        calls.append(generate(samplers, Request(LONG_PROMPT, 150, seed)))
        cancelled = generate(samplers, Request([5], 400, seed))
        time.sleep(0.02 * seed)
        cancelled.cancel(running=True)
    for _ in range(8):
        time.sleep(0.1)
        push()
    traces = [trace_of(LONG_PROMPT, *call.result()) for call in calls]
    assert {sum(trace.mask) for trace in traces} == {150}
    return traces


def requests_go_on_across_pushes(samplers, make, push):
    traces = traces_across_pushes(samplers, push)
    assert any(len(set(trace.versions)) > 2 for trace in traces)
    for trace in traces:
        assert trace.versions == sorted(trace.versions)
        check_trace(trace, make)


def copies_follow_their_seed(samplers):
    ask = functools.partial(Request, [3, 14], 8)
    made = generate(samplers, ask(5, 2), ask(7), ask(5)).result()
    assert len({tuple(one.tokens) for one in made}) == 3
    assert generate(samplers, ask(5)).result()[0].tokens == made[2].tokens


def bad_requests_fail_alone(samplers):
    good = generate(samplers, Request([3], 40, 0))
    for request, words in [
        (Request([3] * 512, 1), "max_context"),
        (Request([3, 5000], 1), "token|vocabulary"),
        (Request([3], 1, 0, temperature=0.001), "lowest temperature"),
    ]:
        with pytest.raises(Exception, match=words):
            generate(samplers, request).result()
    assert len(good.result()[0].tokens) == 40
    (cut,) = generate(samplers, Request([3] * 509, 10)).result()
    assert (len(cut.tokens), cut.is_truncated) == (3, True)


def a_second_eos_is_no_truncation(samplers, stops):
    """Not even as the last token that there is room for."""
    made = generate(samplers, *(Request([3], 1, 0, copy, temperature=2) for copy in range(40))).result()
    assert [one.is_truncated for one in made] == [one.tokens[0] not in stops for one in made]
    assert {one.tokens[0] for one in made} & set(stops[1:])
    for one in generate(samplers, *(Request([3], 200, 0, copy, temperature=2) for copy in range(3))).result():
        assert [token in stops for token in one.tokens] == [False] * (len(one.tokens) - 1) + [True]
