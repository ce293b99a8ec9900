"""Trainers that push to two-worker servers on other hosts. Their interpreter has no vLLM.

Each server starts from the model of seed 0, so what it says at first is what a fresh load says.
"""

import functools
import itertools
import os
import signal
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import vllm_requests
from vllm_models import LENGTH, greedy, mixtral, on_ranks, sharded, tied_llama, with_adapter
from vllm_requests import ask

import shoal
from shoal import weights
from shoal.integrations import vllm

PROMPT = [*range(100), *range(50)]  # longer than a block of the prefix cache


def said(url, model="base"):
    return vllm_requests.log_probs(url, PROMPT, LENGTH, model)


def expected(model):
    return pytest.approx(greedy(model, PROMPT)[1], abs=2e-3)


def is_paused(url):
    return ask(url, "/is_paused")["is_paused"]


def from_sharded_ranks(url, make, ranks):
    fresh, other = said(url), expected(make(1))

    def train(rank):
        model, start = sharded(make(1)), sharded(make(0)).state_dict()
        with vllm.connect(model, url) as engines:
            assert engines.push().version == 1
            assert rank or said(url) == other != fresh
            model.load_state_dict(start)
            assert engines.push(version=7).version == 7
            assert rank or said(url) == fresh

    assert on_ranks(ranks, train) == [0] * ranks
    assert ask(url, "/weight_info") == {"weight_version": "7"}


def each_worker_gets_only_its_slice(url):
    model = tied_llama(1)
    with vllm.connect(model, url + "/v1/") as engines:
        size = sum(parameter.nbytes for parameter in model.parameters())
        assert size < engines.push().bytes_moved < 1.01 * size  # both get the norms
    assert said(url) == expected(model)


def a_request_survives(url):
    old, new = tied_llama(2), tied_llama(3)
    vllm.connect(old, url).push()
    with vllm.connect(new, url) as engines:
        stream = vllm_requests.stream(url, PROMPT, 300)
        tokens = list(itertools.islice(stream, 2))
        engines.push()
        tokens += stream
    assert len(tokens) == 300
    assert tokens[:2] == greedy(old, PROMPT, 2)[0]
    assert tokens[-20:] == greedy(new, PROMPT + tokens[:-20], 20)[0]  # so its own cache was made anew


def a_model_that_does_not_fit_is_named(url):
    before = said(url)
    stray = tied_llama(1)
    stray.value_head = torch.nn.Linear(4, 1)
    for model, name in [
        (stray, r"value_head\.weight"),
        (tied_llama(1, num_hidden_layers=1), r"nothing for the engine's 'model\.layers\.1\."),
        (tied_llama(1, intermediate_size=64), r"layers\.0\.mlp\.gate_proj"),
    ]:
        with pytest.raises(shoal.Error, match=rf"worker 0 of the vLLM server at {url}.*{name}"):
            vllm.connect(model, url)
    assert said(url) == before


def sleep_and_pauses_are_respected(url):
    with vllm.connect(model := tied_llama(4), url) as engines:
        ask(url, "/sleep?level=2", {})
        with pytest.raises(shoal.Error, match=r"asleep.*wake_up"):
            engines.push()
        ask(url, "/wake_up?tags=weights", {})
        engines.push()
        assert is_paused(url)
        ask(url, "/wake_up?tags=kv_cache", {})
        assert said(url) == expected(model)
        ask(url, "/pause", {})
        engines.push()
        assert is_paused(url)
        ask(url, "/resume", {})


def refusal(url):
    with pytest.raises(urllib.error.HTTPError) as caught:
        said(url)
    return caught.value.code, caught.value.read().decode()


def a_trainer_dies_before_it_sends(url, make):
    def die_once_paused(rank):
        def die(**_):
            # The workers then wait for the push, and keep the server from answering even this.
            with pytest.raises(TimeoutError):  # noqa: PT012
                while True:
                    urllib.request.urlopen(url + "/is_paused", timeout=1).close()
            os.kill(os.getpid(), signal.SIGKILL)

        engines, sender = vllm.Engines(url), weights.Sender(vllm._checkpoint.Checkpoint(make(0)))
        engines.connect(sender)
        engines.push(sender)
        sender.send = die
        engines.push(sender)

    assert on_ranks(1, die_once_paused) == [-signal.SIGKILL]
    assert said(url) == expected(make(0))
    assert not is_paused(url)


def requests_fail_until_a_whole_push(url, make, may_lack_text=False):
    def die_part_way(rank):
        pairs = vllm._checkpoint.Checkpoint(doomed := make(5))()
        size = sum(parameter.nbytes for parameter in doomed.parameters())

        def until_death():
            before = psutil.net_io_counters().bytes_sent
            yield from itertools.islice(pairs.items(), len(pairs) - 2)
            # They may all still be in its ring, and a push that has brought nothing tears nothing.
            while psutil.net_io_counters().bytes_sent - before < size / 4:
                time.sleep(0.01)
            os._exit(3)

        sources = iter([pairs.items(), until_death()])
        engines, sender = vllm.Engines(url), weights.Sender(lambda: iter(next(sources)))
        engines.connect(sender)
        engines.push(sender)

    model = make(6)
    with vllm.connect(model, url) as engines, ThreadPoolExecutor() as elsewhere:
        ask(url, "/pause?mode=keep", {})
        waiting = elsewhere.submit(refusal, url)
        assert on_ranks(1, die_part_way) == [3]
        answers = [waiting.result(60), *(refusal(url) for _ in range(4))]
        ask(url, "/resume", {})
        for code, text in [*answers, refusal(url)]:
            assert (code == 503 and "half written" in text) or (code == 500 and may_lack_text), text
        partial = vllm.Engines(url)
        sender = weights.Sender({name: one for name, one in model.state_dict().items() if "norm" in name})
        partial.connect(sender)
        with pytest.raises(shoal.Error, match="half written, and this one leaves it out"):
            partial.push(sender)
        assert refusal(url)[0] >= 500
        engines.push()  # which connects again, since the other trainer took its place
        assert said(url) == expected(model)


def a_part_of_the_experts_is_refused(url):
    tensors = vllm._checkpoint.Checkpoint(mixtral(1))()
    for left_out in "experts.3.w3", "w2", "k_proj":
        sender = weights.Sender({name: one for name, one in tensors.items() if left_out not in name})
        with pytest.raises(shoal.Error, match="lacks some or all"):
            vllm.Engines(url).connect(sender)


def a_worker_that_dies_is_named(url, worker):
    def killing(pairs):
        yield from pairs[:-2]
        worker.kill()
        yield from pairs[-2:]

    pairs = list(vllm._checkpoint.Checkpoint(model := mixtral(7))().items())
    sources = iter([iter(pairs), killing(pairs)])
    engines, sender = vllm.Engines(url), weights.Sender(lambda: next(sources))
    engines.connect(sender)
    with pytest.raises(shoal.Error, match=rf"(?s){url}.*pid {worker.pid}"):
        engines.push(sender)
    with pytest.raises(shoal.Error, match=url):
        vllm.connect(model, url)


def an_adapter_goes_alone(url):
    vllm.connect(tied_llama(0), url).push()
    base = said(url)
    with_adapter(tied_llama(0), 1).save_pretrained("adapter")
    ask(url, "/v1/load_lora_adapter", {"lora_name": "fresh", "lora_path": os.path.abspath("adapter")})
    fresh, other = said(url, "fresh"), expected(with_adapter(tied_llama(0), 2))

    def train(rank):
        model, start = (sharded(with_adapter(tied_llama(0), seed)) for seed in (2, 1))
        with vllm.connect(model, url, adapter="policy") as engines:
            size = sum(one.numel() * 4 for one in model.parameters() if one.requires_grad)
            assert engines.push().bytes_moved == 2 * size
            assert rank or said(url, "policy") == other != fresh
            model.load_state_dict(start.state_dict())
            engines.push()
            assert rank or said(url, "policy") == fresh != base

    assert on_ranks(2, train) == [0, 0]
    with pytest.raises(shoal.Error, match="rank 32 is greater than max_lora_rank"):
        vllm.connect(with_adapter(tied_llama(0), 3, rank=32), url, adapter="policy").push()
    vllm.connect(tied_llama(0), url).push()  # at which vLLM drops the adapters that it has loaded
    assert (said(url, "policy"), said(url)) == (fresh, base)


def dense(url):
    from_sharded_ranks(url, tied_llama, 3)
    each_worker_gets_only_its_slice(url)
    a_request_survives(url)
    a_model_that_does_not_fit_is_named(url)
    sleep_and_pauses_are_respected(url)
    a_trainer_dies_before_it_sends(url, tied_llama)
    requests_fail_until_a_whole_push(url, tied_llama)
    an_adapter_goes_alone(url)


def replicas(url, make=tied_llama):
    vllm.connect(model := make(1), url).push()
    for replica in range(2):
        assert vllm_requests.log_probs(url, PROMPT, LENGTH, replica=replica) == expected(model)
    a_trainer_dies_before_it_sends(url, make)
    # It has two API processes, and only one of them takes the push.
    requests_fail_until_a_whole_push(url, make, ask(url, "/version")["version"] == "0.29.0")


def experts(url):
    from_sharded_ranks(url, mixtral, 3)
    a_part_of_the_experts_is_refused(url)
    requests_fail_until_a_whole_push(url, mixtral)
    a_worker_that_dies_is_named(url, psutil.Process(int(sys.argv[3])).children(recursive=True)[-1])


if __name__ == "__main__":
    vllm_requests.wait_until_up(sys.argv[2], int(sys.argv[3]))
    shared = functools.partial(replicas, make=mixtral)
    {"dense": dense, "experts": experts, "replicas": replicas, "shared_experts": shared}[sys.argv[1]](
        sys.argv[2]
    )
