"""The suite on ends in threads. test_distributed.py and tests/gpu run it on ends in processes."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from local_ends import on_host
from nixl_package import nixl_folder, ucx_on
from transport_suite import Transport, TransportSuite, on

from shoal import weights


@pytest.fixture
def ranks():
    def start(actor, function, *args):
        return threads.submit(function, actor, *args)

    with ThreadPoolExecutor(4) as threads:
        yield [partial(start, SimpleNamespace()) for _ in range(4)]


class SharedSources(Transport):
    """Receivers read the senders' own tensors."""

    def before_push(self, ends):
        on(
            ends.senders,
            lambda actor: weights.share({name: one.tensor for name, one in actor.shards.items()}),
        )


class Placed(Transport):
    """Its ranks are on these hosts, and use loopback between them."""

    def __init__(self, hosts, ranks, forced=None):
        super().__init__(ranks, forced=forced)
        self.hosts = hosts

    def placed(self, descriptions):
        return list(map(on_host, descriptions, self.hosts))


TRANSPORTS = {
    "rings": Transport,
    "shared sources": SharedSources,
    "tcp beside rings": partial(Placed, [0, 1, 2, 0]),
    "tcp by request": partial(Transport, forced="tcp"),
    "tcp between colocated ranks": partial(Placed, [0, 1, 1, 0]),
    "gloo between colocated ranks": partial(Placed, [0, 1, 1, 0], forced="gloo"),
}


class TestInThreads(TransportSuite):
    @pytest.fixture(params=TRANSPORTS)
    def transport(self, request, ranks, monkeypatch):
        monkeypatch.setenv("SHOAL_ADDRESS", "127.0.0.1")
        return TRANSPORTS[request.param](ranks)


@pytest.mark.frameworks
@pytest.mark.timeout(300)
class TestNixl(TransportSuite):
    @pytest.fixture
    def transport(self, ranks, monkeypatch):
        for name, value in {"SHOAL_ADDRESS": "127.0.0.1", **ucx_on("lo")}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.syspath_prepend(nixl_folder())
        return Placed([0, 1, 2, 0], ranks, forced="nixl")
