"""Pools of `rollouts.VllmSampler` on a real vLLM. The argument names a case."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import peft
import pytest
import vllm_episodes as cases
from vllm_models import continuation, llama, mixtral, save, tied_llama, with_adapter

import shoal
from shoal import rollouts, weights

SETTINGS = {"dtype": "float32", "enforce_eager": True}


class Trainer:
    def __init__(self, make):
        self.make, self.model = make, make(1)

    def become(self, version):
        self.model.load_state_dict(self.make(version).state_dict())

    def weights(self):
        return {name: one.detach() for name, one in self.model.named_parameters() if one.requires_grad}


def start(cluster, make, folder, shape=1, **arguments):
    """The samplers' mesh and pool, and a function that pushes the next version."""
    trainer = cluster.spawn(Trainer)(make)
    mesh = cluster.spawn(rollouts.VllmSampler, shape)(folder, **SETTINGS, **arguments)
    samplers = mesh.pool("dp") if shape != 1 else mesh.pool()
    mesh.ready()
    channel = weights.connect(trainer, "weights", samplers, "weights")
    versions = iter(range(1, 10**6))

    def push():
        trainer.all("become")(version := next(versions))
        return channel.push(version=version).result().version

    return mesh, samplers, push


def check_pushes(samplers, make, push):
    cases.equal_weights_give_equal_log_probs(samplers, make, 0)
    cases.a_prompt_after_a_push_is_as_in_a_fresh_engine(samplers, make, push)
    cases.requests_go_on_across_pushes(samplers, make, push)


def dense(cluster):
    folder = cases.save_with_sampling_defaults(tied_llama(0))
    _, samplers, push = start(cluster, tied_llama, folder, enable_sleep_mode=True)
    check_pushes(samplers, tied_llama, push)
    cases.copies_follow_their_seed(samplers)
    cases.bad_requests_fail_alone(samplers)

    for _ in range(2):
        samplers.all("rest")().result()
    version = push()
    samplers.all("rest")().result()
    cases.equal_weights_give_equal_log_probs(samplers, tied_llama, version)
    events = Path("sleep-0.txt").read_text().split()
    assert events == ["sleep", "weights", "kv_cache", "sleep", "weights+kv_cache"]

    for arguments, words in ({"tensor_parallel_size": 2}, '"tp": 2'), ({"logprobs_mode": "raw"}, "Leave it"):
        with pytest.raises(ValueError, match=words):
            rollouts.VllmSampler(folder, **arguments)


def adapted(version):
    return with_adapter(llama(0), version) if version else llama(0)


def adapter(cluster):
    """A sync that sent only the frozen base would leave the log-probabilities as they were."""
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    _, samplers, push = start(cluster, adapted, save(llama(0)), adapter=config)
    check_pushes(samplers, adapted, push)


def experts(cluster):
    """Their tensors come one by one, and vLLM must reload them together."""
    stops = list(range(60, 100))
    folder = cases.save_with_sampling_defaults(mixtral(0), stops)
    _, samplers, push = start(cluster, mixtral, folder)
    cases.a_second_eos_is_no_truncation(samplers, stops)
    for _ in range(2):
        fresh = continuation(mixtral(version := push()))
        (made,) = cases.generate(samplers, rollouts.Request([3, 14, 15, 9, 26], len(fresh))).result()
        assert made.tokens == fresh[: len(made.tokens)]
        cases.equal_weights_give_equal_log_probs(samplers, mixtral, version)


def tensor_parallel(cluster):
    """Two engines of two ranks. The first, which has the mesh's store, loses its second rank."""
    mesh, samplers, push = start(cluster, llama, save(llama(0)), {"dp": 2, "tp": 2})
    check_pushes(samplers, llama, push)
    version, pids = push(), [worker.pid for worker in mesh.status()]

    @functools.cache
    def kill():
        os.kill(pids[1], signal.SIGKILL)

    calls = [cases.generate(samplers, rollouts.Request([3], 300, seed)) for seed in range(2)]
    for trace in cases.play(samplers, functools.partial(cases.three_turns, between=lambda _: kill())):
        cases.check_trace(trace, llama)
    assert sorted(type(cases.error_of(call)).__name__ for call in calls) == ["NoneType", "WorkerDied"]

    while len(both := samplers.all("generate")([rollouts.Request([3], 9, 0)]).result()) < 2:
        time.sleep(0.5)
    assert both[0][0].tokens == both[1][0].tokens
    assert both[0][0].versions == [version] * 9
    assert [worker.pid in pids for worker in mesh.status()] == [False, False, True, True]
    cases.requests_go_on_across_pushes(samplers, llama, push)


if __name__ == "__main__":
    with shoal.start() as running:
        globals()[sys.argv[1]](running)
