"""Which version a target holds, and readers that hold it still."""

import asyncio
import contextvars
import os
import time

import pytest
from forking import forked
from prelude import spawn, wait_for
from weight_actors import Reader, Store
from weight_values import POISON, model

import shoal
from shoal import weights
from shoal._util import timeouts

FORKED = forked("weight_actors")


@pytest.fixture(scope="module")
def source(cluster):
    return cluster.spawn(Store, 1, **FORKED)()


@pytest.fixture
def target(cluster):
    mesh = cluster.spawn(Reader, 1, **FORKED)()
    yield mesh
    mesh.stop(wait=False)


@pytest.fixture
def push(source, target):
    source.all(Store.load)(model, 1)
    channel = weights.connect(source, "weights", target, "weights")

    def push(version):
        source.all(Store.fill)(version)
        return channel.push(version)

    return push


def held(target):
    return target.one(Store.run)(lambda actor: (weights.version(), actor.version())).result()


def in_background(target, work):
    """As a task that is no call of the pusher's, which a push would wait for in any case."""
    target.one(Reader.start)(work).result()
    return lambda: target.one(Reader.outcome)().result()


def test_versions_may_be_named_and_must_rise(source, target):
    source.all(Store.load)(model, 7)
    channel = weights.connect(source, "weights", target, "weights")
    assert held(target) == (0, POISON)
    assert [channel.push(version).result().version for version in (None, 40, None)] == [1, 40, 41]
    source.all(Store.fill)(8)
    with pytest.raises(shoal.Error, match="versions must rise, and version 41 cannot follow version 41"):
        channel.push(version=41).result()
    assert held(target) == (41, 7)
    for version, error in (
        (0, ValueError),
        (-1, ValueError),
        (1 << 63, ValueError),
        (2.0, TypeError),
        (True, TypeError),
    ):
        with pytest.raises(error, match="a version is"):
            channel.push(version)


def test_a_target_that_reads_its_version_never_sees_one_twice(source, target):
    for version in 1, 2:
        source.all(Store.load)(model, version)
        assert weights.connect(source, "weights", target, "weights").push().result().version == version
        assert held(target) == (version, version)


@pytest.mark.parametrize("function", [weights.version, weights.reading])
def test_outside_a_worker_there_is_no_target(function):
    with pytest.raises(shoal.Error, match="no worker"):
        function()


def slow_pass(actor):
    first = actor.version()
    time.sleep(0.002)
    return first, actor.version()


def pass_in_a_block(actor):
    with weights.reading() as version:
        return version, *slow_pass(actor)


async def in_to_thread(actor):
    return await asyncio.to_thread(slow_pass, actor)


async def in_a_block_in_to_thread(actor):
    return await asyncio.to_thread(pass_in_a_block, actor)


async def in_a_block_in_another_thread(actor):
    return await asyncio.get_running_loop().run_in_executor(actor.threads, pass_in_a_block, actor)


async def across_awaits(actor):
    async with weights.reading() as version:
        first = await in_to_thread(actor)
        async with weights.reading() as inner:
            await asyncio.sleep(0.001)
        return version, inner, *first, *await in_a_block_in_to_thread(actor)


async def in_a_plain_block_on_the_loop(actor):
    await asyncio.sleep(0)
    return pass_in_a_block(actor)


@pytest.mark.parametrize(
    "read",
    [
        in_to_thread,
        in_a_block_in_to_thread,
        in_a_block_in_another_thread,
        across_awaits,
        in_a_plain_block_on_the_loop,
    ],
)
def test_readers_that_never_pause_each_see_one_version_and_starve_no_push(target, push, read):
    async def keep_reading(actor):
        async def one():
            seen = []
            while not seen or seen[-1] != {12}:
                seen.append(set(await read(actor)))
            return seen

        return await asyncio.gather(*(one() for _ in range(10)))  # more than the executor has threads

    push(1).result()
    outcome = in_background(target, keep_reading)
    for version in range(2, 13):
        push(version).result()
    seen = [versions for reader in outcome() for versions in reader]
    assert all(len(versions) == 1 for versions in seen), seen
    assert len(set.union(*seen)) > 2


def test_a_request_in_a_block_may_wait_for_an_engines_thread(target, push):
    async def request(actor):
        from shoal._worker.readers import readers  # the worker's own

        async def engine():
            while not readers.in_the_way():
                await asyncio.sleep(0.001)
            return await in_to_thread(actor)

        step = asyncio.create_task(engine())
        async with weights.reading() as version:
            return version, *await step

    push(1).result()
    outcome = in_background(target, request)
    push(2).result()
    assert outcome() == (1, 1, 1)


def test_an_async_stream_holds_one_version_and_a_plain_one_cannot(target, push):
    push(1).result()
    stream = iter(target.stream(Reader.tokens)(500))
    assert next(stream) == (1, 1)
    push(2).result()
    assert list(stream) == [(1, 1)] * 499
    with pytest.raises(shoal.Error, match="plain generator cannot yield inside"):
        list(target.stream(Reader.plain_tokens)())
    assert push(3).result().version == 3


def test_a_block_that_is_cancelled_while_held_back_holds_nothing(target, push):
    async def cancel_one(actor):
        async def enter():
            async with weights.reading():
                await asyncio.Event().wait()

        from shoal._worker.readers import readers  # the worker's own

        async with weights.reading():
            while not readers.in_the_way():
                await asyncio.sleep(0.001)
            waiting = [
                asyncio.create_task(work, context=contextvars.Context()) for work in (enter(), enter())
            ]
            await asyncio.sleep(0.01)
            for task in waiting:
                task.cancel()
        return [type(error) for error in await asyncio.gather(*waiting, return_exceptions=True)]

    outcome = in_background(target, cancel_one)
    push(1).result()
    assert outcome() == [asyncio.CancelledError] * 2
    assert push(2).result().version == 2


@pytest.mark.parametrize("read", [across_awaits, in_to_thread])
def test_half_written_weights_cannot_be_read(source, target, tmp_path, read):
    path = tmp_path / "refused"

    def breaking(actor):
        yield "w", actor.tensors["w"]
        if actor.version() == 2:
            raise KeyError

    async def read_until_refused(actor):
        while True:
            try:
                assert set(await read(actor)) == {1}
            except weights.Incomplete:
                path.touch()
                return weights.version()

    source.all(Store.load)(model, 1)
    channel = weights.connect(source, breaking, target, "weights", before=in_to_thread)
    channel.push().result()
    outcome = in_background(target, read_until_refused)
    source.all(Store.fill)(2)
    with pytest.raises(KeyError):
        channel.push().result()
    wait_for(path)
    source.all(Store.fill)(3)
    channel.push().result()
    assert outcome() == 1


def test_a_push_that_waits_for_a_thread_says_so(drive):
    def program():
        class Sampler(Store):
            async def start(self):
                timeouts.STILL_WAITING = 0.1
                self.tensors = model(POISON)
                self.task = asyncio.create_task(asyncio.to_thread(input_file))

        def input_file():
            while not os.path.exists("go"):
                time.sleep(0.01)

        source, target = spawn(1, Store), spawn(1, Sampler)
        source.all("load")(model, 1)
        target.all("start")()
        weights.connect(source, "weights", target, "weights").push().result()

    driver = drive(program)
    driver.wait_for_stderr("a push is still waiting for input_file() in asyncio.to_thread")
    (driver.folder / "go").touch()
    driver.finish()
