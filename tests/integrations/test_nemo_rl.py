"""The parts of NeMo-RL's transport that need no NeMo-RL. jobs/nemo_rl has the rest."""

import importlib
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import shoal

PACKAGE = "shoal.integrations.nemo_rl"
ENGINE = """
class CheckpointEngine:
    def prepare(self): ...
    def init_policy_process_group(self, *, worker_rank, train_world_size, rollout_world_size, metadata): ...
    def init_rollout_process_group(self, *, rollout_rank, train_world_size, rollout_world_size, metadata): ...
    def send_weights(self, weights): ...
    def receive_weight_batches(self): ...
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the adapter beside a NeMo-RL that has only one module."""

    def load(text=ENGINE, module="checkpoint_engines/base.py"):
        (path := Path(tmp_path, "nemo_rl/utils", module)).parent.mkdir(parents=True)
        path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(PACKAGE)

    yield load
    for name in [name for name in sys.modules if name.startswith(("nemo_rl", PACKAGE))]:
        del sys.modules[name]


def test_a_release_without_transports_is_refused(load):
    with pytest.raises(shoal.Error, match=r"No module named 'nemo_rl\.utils\.checkpoint_engines'"):
        load(module="other.py")


def test_a_changed_interface_is_named(load):
    with pytest.raises(shoal.Error, match="init_policy_process_group does not take worker_rank"):
        load(ENGINE.replace("worker_rank", "rank"))


def test_bad_options_and_misuse_are_named(load):
    transport = load().Transport
    for name, value in [("timeout", "60"), ("timeout", 0), ("device", "gpu"), ("device", True)]:
        with pytest.raises(ValueError, match=f"{name} in refit_cfg"):
            transport(1 << 20, **{name: value})
    with pytest.raises(shoal.Error, match="must be prepared by the NeMo-RL worker"):
        transport(1 << 20, device="cuda").prepare()


def test_only_workers_with_a_ticket_get_calls_and_each_engine_has_its_own(load):
    adapter = load()
    links = adapter._links
    listener = links.Listener("127.0.0.1")
    workers = [{"rank": rank, "ticket": links.new_ticket(), "name": "a worker"} for rank in (0, 1, 0, 1)]
    stranger = links.dial(listener.invitation, links.new_ticket())
    socket.create_connection(("127.0.0.1", listener.invitation["port"])).close()
    ends = [links.dial(listener.invitation, worker["ticket"]) for worker in workers[::-1]][::-1]
    accepted = listener.accept({worker["ticket"]: worker["name"] for worker in workers}, 10)
    with pytest.raises(ConnectionError):
        stranger.receive()
    with ThreadPoolExecutor(len(ends)) as threads:
        for number, end in enumerate(ends):
            threads.submit(links.answer, end, SimpleNamespace(shoal_add=number.__add__, add=number.__add__))
        try:
            engines = list(adapter._policy._engines(accepted, workers))
            refusal = {"failure": "a vLLM worker answers only Shoal's own calls, not 'add'"}
            assert engines[0]("add", [10]) == [refusal, refusal]
            assert [call("shoal_add", [10]) for call in engines] == [[10, 11], [12, 13]]
        finally:
            for link in accepted:
                link.close()
    for link in stranger, *ends:
        link.close()


def test_a_worker_that_never_connects_is_named(load):
    links = load()._links
    listener = links.Listener("127.0.0.1")
    with pytest.raises(shoal.WaitTimeout, match="for the worker on n2 to connect"):
        listener.accept({links.new_ticket(): "the worker on n2"}, 0.05)
    with pytest.raises(shoal.Error, match=r"cannot reach the policy's rank 0 at 127\.0\.0\.1"):
        links.dial(listener.invitation, links.new_ticket())
