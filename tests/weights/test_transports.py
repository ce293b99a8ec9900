"""The suite on the core's transports. test_distributed.py and tests/gpu run it on the others."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from local_ends import place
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


class Tcp(Transport):
    """The last receiver is on the first sender's host, so the push uses shared memory as well."""

    def before_push(self, ends):
        place(on(self.ranks, lambda actor: actor.end), [0, 1, 2, 0])


class TestTheCore(TransportSuite):
    @pytest.fixture(params=[Transport, SharedSources, Tcp], ids=["rings", "shared sources", "tcp"])
    def transport(self, request, ranks):
        return request.param(ranks)
