import asyncio
import threading

import pytest
from call_actors import Async, Plain

import shoal


def test_a_thousand_calls_are_in_flight_at_once(concurrent):
    futures = [concurrent.one(Async.wait)(number) for number in range(1000)]
    assert concurrent.one(Async.release)().result() == 1000
    assert [future.result() for future in futures] == list(range(1000))


def test_async_methods_run_on_the_main_thread_in_the_constructors_loop(concurrent):
    async def where(actor):
        return threading.current_thread() is threading.main_thread(), asyncio.get_running_loop() is actor.loop

    assert concurrent.one(Async.run_async)(where).result() == (True, True)


def run_in_a_new_loop():
    return asyncio.run(asyncio.sleep(0, "done"))


def run_in_the_current_loop_and_close_it():
    loop = asyncio.get_event_loop()
    try:
        return loop.run_until_complete(asyncio.sleep(0, "done"))
    finally:
        loop.close()


@pytest.mark.parametrize("script", [run_in_a_new_loop, run_in_the_current_loop_and_close_it])
def test_a_plain_method_can_run_a_loop_while_async_calls_wait(concurrent, script):
    waiting = concurrent.one(Async.wait)("kept")
    assert concurrent.one(Async.run)(script).result() == "done"
    concurrent.one(Async.release)()
    assert waiting.result() == "kept"


def test_a_background_task_runs_between_calls(concurrent, gate):
    async def background():
        while not gate.has("open"):
            await asyncio.sleep(0.001)
        gate.mark("seen")

    async def start(actor):
        actor.task = asyncio.create_task(background())

    concurrent.one(Async.run_async)(start).result()
    gate.open()
    gate.wait_for("seen")


def test_a_coroutine_from_a_plain_wrapper_is_awaited(spawn):
    assert spawn(Plain)().one(Plain.run)(asyncio.sleep, 0, "done").result() == "done"


def test_an_async_method_awaits_other_meshes_and_itself(concurrent, four):
    async def fan_out(actor, own, other):
        streamed = [item async for item in own.stream(Async.count_async)(40)]
        return streamed, await asyncio.gather(own.one(Async.note_async)("own"), other.all(Plain.rank)())

    result = concurrent.one(Async.run_async)(fan_out, concurrent, four).result()
    assert result == (list(range(40)), ["own", [0, 1, 2, 3]])


def test_blocking_on_oneself_is_an_error_in_any_loop(concurrent):
    async def block(actor, own):
        return own.one(Async.rank)().result()

    async def wait(own):
        return await own.one(Async.rank)()

    for future in (
        concurrent.one(Async.run_async)(block, concurrent),
        concurrent.one(Async.run)(lambda own: asyncio.run(wait(own)), concurrent),
        concurrent.one(Async.run)(
            lambda own: asyncio.get_event_loop().run_until_complete(wait(own)), concurrent
        ),
    ):
        with pytest.raises(shoal.Error, match="must run itself"):
            future.result()


def test_a_method_that_cancels_its_task_fails_only_its_own_call(concurrent):
    async def cancel_own_task(actor):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    waiting = concurrent.one(Async.wait)("kept")
    with pytest.raises(shoal.RemoteError, match="CancelledError"):
        concurrent.one(Async.run_async)(cancel_own_task).result()
    concurrent.one(Async.release)()
    assert waiting.result() == "kept"


def test_context_padding_belongs_to_each_concurrent_call(spawn):
    class Padded(Async):
        async def padding(self, rows):
            await self.wait(None)
            return shoal.context().padding

    mesh = spawn(Padded, 2)()
    futures = [mesh.all(Padded.padding)(shoal.rows([0] * count, uneven="pad")) for count in (3, 4)]
    mesh.all(Async.release)()
    assert [future.result() for future in futures] == [[0, 1], [0, 0]]


def test_a_stop_cancels_unfinished_methods(spawn, gate):
    async def endless(actor):
        try:
            await asyncio.Event().wait()
        finally:
            gate.mark("cleaned")

    mesh = spawn(Async)().ready()
    future = mesh.one(Async.run_async)(endless)
    mesh.stop(wait=False)
    assert gate.has("cleaned")
    with pytest.raises(shoal.Error, match="was stopped"):
        future.result()


@pytest.mark.parametrize("when", ["import", "constructor", "method"])
def test_loops_tasks_and_subprocesses_work_once_a_library_has_set_uvloops_policy(cluster, when):
    def install():
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

    class AtImport:
        def __reduce__(self):
            return install, ()

    class Engine:
        def __init__(self, _):
            if when == "constructor":
                install()
            self.background = asyncio.get_event_loop().create_task(asyncio.sleep(0, "ran"))

        async def tool(self):
            if when == "method":
                install()
            child = await asyncio.create_subprocess_shell("echo out; exit 3", stdout=asyncio.subprocess.PIPE)
            return await self.background, await child.stdout.read(), await child.wait()

        def plain(self):
            return asyncio.run(asyncio.sleep(0, "plain"))

    mesh = cluster.spawn(Engine)(AtImport() if when == "import" else None)
    for _ in range(2):
        assert mesh.one(Engine.tool)().result() == ("ran", b"out\n", 3)
        assert mesh.one(Engine.plain)().result() == "plain"
    mesh.stop()
