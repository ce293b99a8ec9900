"""The suite on the core's transports. test_distributed.py and tests/gpu run it on the others."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from local_ends import on_host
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
    """Its ranks are on these hosts, and use TCP over loopback between them."""

    def __init__(self, hosts, ranks):
        super().__init__(ranks)
        self.hosts = hosts

    def placed(self, descriptions):
        return list(map(on_host, descriptions, self.hosts))


TRANSPORTS = {
    "rings": Transport,
    "shared sources": SharedSources,
    "tcp beside rings": partial(Placed, [0, 1, 2, 0]),
    "tcp by request": partial(Transport, forced="tcp"),
    "tcp between colocated ranks": partial(Placed, [0, 1, 1, 0]),
}


class TestTheCore(TransportSuite):
    @pytest.fixture(params=TRANSPORTS)
    def transport(self, request, ranks, monkeypatch):
        monkeypatch.setenv("SHOAL_ADDRESS", "127.0.0.1")
        return TRANSPORTS[request.param](ranks)
