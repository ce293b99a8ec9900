"""A pool of `rollouts.ServerSampler` on real servers, which have a key and end with this program."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version as release_of

import pytest
import vllm_episodes as cases
from vllm_models import tied_llama, with_adapter
from vllm_requests import ask, wait_until_up

import shoal
from shoal import rollouts
from shoal.integrations import vllm

HAS_SPANS = not release_of("vllm").startswith("0.29")
PROCESSED = "--logprobs-mode=processed_logprobs"


def serve(stack, port, *options):
    command = [
        *[sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "model", "--host=127.0.0.1"],
        *[f"--port={port}", "--dtype=float32", "--enforce-eager", *["--enable-scale-out"] * HAS_SPANS],
        *['--weight-transfer-config={"backend": "shoal"}', *options],
    ]
    with open(f"{port}.log", "w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    @stack.callback
    @functools.cache
    def kill():
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()

    wait_until_up(url := f"http://127.0.0.1:{port}", server.pid)
    return url, kill


def pusher(make, *urls, **options):
    engines, versions = vllm.connect(model := make(1), *urls, **options), itertools.count(1)

    def push():
        model.load_state_dict(make(version := next(versions)).state_dict())
        return engines.push(version=version).version

    return push


def no_version_is_newer_than_the_truth(samplers, push):
    traces, newest, later = cases.traces_across_pushes(samplers, push), push(), 0
    for trace in traces:
        claimed = trace.versions[-1]
        by_version = [cases.log_probs(tied_llama(one), trace.tokens) for one in range(claimed, newest)]
        for place in itertools.compress(itertools.count(), trace.mask):
            gaps = [abs(expected[place] - trace.log_probs[place]) for expected in by_version]
            assert min(gaps) < cases.CLOSE
            later += gaps[0] > cases.CLOSE
    assert later


def a_request_outlives_an_abort(samplers, url):
    call = cases.generate(samplers, rollouts.Request([3], 300, 0))
    for _ in range(3):
        time.sleep(0.2)
        ask(url, "/pause?mode=abort", {})
        time.sleep(0.2)  # so that it asks again while the server is paused
        ask(url, "/resume", {})
    assert len(call.result()[0].tokens) == 300
    cases.check_trace(cases.trace_of([3], *call.result()), tied_llama)


def dense(cluster, stack):
    with ThreadPoolExecutor() as threads:
        (doomed, kill), (url, _) = threads.map(lambda port: serve(stack, port, PROCESSED), [8001, 8002])
    samplers = cluster.spawn(rollouts.ServerSampler)(url).pool()
    push = pusher(tied_llama, doomed, url)
    cases.equal_weights_give_equal_log_probs(samplers, tied_llama, push())
    cases.a_prompt_after_a_push_is_as_in_a_fresh_engine(samplers, tied_llama, push)
    if HAS_SPANS:
        cases.requests_go_on_across_pushes(samplers, tied_llama, push)
    else:
        no_version_is_newer_than_the_truth(samplers, push)
    cases.copies_follow_their_seed(samplers)
    cases.bad_requests_fail_alone(samplers)
    a_request_outlives_an_abort(samplers, url)

    stops = list(range(60, 100))
    stopping = cluster.spawn(rollouts.ServerSampler, name="stopping")(url, stops=stops).pool()
    cases.a_second_eos_is_no_truncation(stopping, stops)

    both = cluster.spawn(rollouts.ServerSampler, 2, name="both")(shoal.each([doomed, url])).ready().pool()
    calls = [cases.generate(both, rollouts.Request([3], 400, seed)) for seed in range(2)]
    for trace in cases.play(both, functools.partial(cases.three_turns, between=lambda _: kill())):
        cases.check_trace(trace, tied_llama)
    assert sum(f"lost the vLLM server at {doomed}" in str(cases.error_of(call)) for call in calls) == 1


def adapter(cluster, stack):
    def adapted(version):
        return with_adapter(tied_llama(0), version)

    os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    url, _ = serve(stack, 8001, PROCESSED, "--enable-lora")
    samplers = cluster.spawn(rollouts.ServerSampler)(url, "policy").pool()
    push = pusher(adapted, url, adapter="policy")
    cases.equal_weights_give_equal_log_probs(samplers, adapted, push())
    cases.a_prompt_after_a_push_is_as_in_a_fresh_engine(samplers, adapted, push)
    with pytest.raises(shoal.Error, match="Give the sampler model='policy'"):
        cluster.spawn(rollouts.ServerSampler, name="base")(url).ready()


def raw(cluster, stack):
    url, _ = serve(stack, 8001)
    with pytest.raises(shoal.Error, match=r"Start it with --logprobs-mode processed_logprobs"):
        cluster.spawn(rollouts.ServerSampler)(url).ready()
    with pytest.raises(shoal.Error, match="Set VLLM_API_KEY"):
        cluster.spawn(rollouts.ServerSampler, name="keyless", env={"VLLM_API_KEY": ""})(url).ready()


if __name__ == "__main__":
    os.environ["VLLM_API_KEY"] = "sesame"
    cases.save_with_sampling_defaults(tied_llama(0))
    with contextlib.ExitStack() as servers, shoal.start() as running:
        globals()[sys.argv[1]](running, servers)
