"""The checked traffic. Each function is one exchange, given the `Program` and a source of chance."""

import asyncio
import contextlib

import shoal

from .actors import NAMED, NotStepped, WrongValue, batch_of, check_rows

SMALL, LARGE = 4, 4096  # tokens in a row: inside the frame, and in the arena


def _draw(chance, width):
    first = chance.randrange(10**9)
    ids = list(range(first, first + chance.choice([1, 2, 7, 16, 25])))
    return ids, batch_of(ids, width, 0)


@contextlib.contextmanager
def _all_read(futures):
    """After one has failed, the others are still read, since an error that nobody reads fails the run."""
    try:
        yield
    except (shoal.Error, NotStepped):
        for future in futures:
            with contextlib.suppress(shoal.Error, NotStepped):
                future.result()
        raise


def small_rows(program, chance):
    meshes = list(program.meshes.values())
    drawn = [_draw(chance, SMALL) for _ in range(4)]
    futures = [meshes[index % 2].map("advance")(batch, 0) for index, (_, batch) in enumerate(drawn)]
    with _all_read(futures):
        for (ids, _), future in zip(drawn, futures, strict=True):
            check_rows(future.result(), ids, SMALL, 1)


def large_rows(program, chance):
    ids, batch = _draw(chance, LARGE)
    options = chance.choice([{}, {"uneven": "pad"}, {"cost": [chance.random() for _ in ids]}])
    mesh = chance.choice(list(program.meshes.values()))
    check_rows(mesh.map("advance")(shoal.rows(batch, **options), 0).result(), ids, LARGE, 1)
    check_rows(batch, ids, LARGE, 0)


def shared_rows(program, chance):
    """Every rank gets the same 2 MiB, whose mapping it keeps unless it has written there."""
    ids = [chance.randrange(10**9)]
    mesh = chance.choice(list(program.meshes.values()))
    writers = shoal.each([chance.random() < 0.3 for _ in range(len(mesh))])
    mesh.all("inspect")(batch_of(ids, 2**18, 0), ids, writers).result()


def mesh_to_mesh(program, chance):
    ids, batch = _draw(chance, width := chance.choice([SMALL, LARGE]))
    first, second = chance.sample(list(program.meshes.values()), 2)
    futures = []
    for stage, mesh in enumerate([first, second, first]):
        futures.append(batch := mesh.map("advance")(batch, stage))
    with _all_read(futures):
        check_rows(batch.result(), ids, width, 3)


def stream(program, chance):
    ids, _ = _draw(chance, SMALL)
    width = chance.choice([SMALL, 2 * LARGE])
    items = list(chance.choice(list(program.meshes.values())).stream("count")(ids, width))
    if len(items) != len(ids):
        raise WrongValue(f"lost or repeated items: a stream ended after {len(items)} of {len(ids)}")
    for one, item in zip(ids, items, strict=True):
        check_rows(item, [one], width, 0)


def call_from_a_worker(program, chance):
    ids, batch = _draw(chance, width := chance.choice([SMALL, LARGE]))
    caller, callee = chance.sample(list(program.meshes.values()), 2)
    check_rows(caller.one("pass_on")(callee, batch).result(), ids, width, 1)


def async_calls(program, chance):
    async def one():
        ids, batch = _draw(chance, SMALL)
        call = program.meshes["sampler"].map("advance_later")
        check_rows(await call(batch, chance.random() / 200), ids, SMALL, 1)

    async def several():
        return await asyncio.gather(*(one() for _ in range(3)), return_exceptions=True)

    if errors := list(filter(None, asyncio.run(several()))):
        raise ExceptionGroup("async calls", errors)


def push(program, chance):
    """From one thread only, so that the version is known."""
    version = program.stepped = program.stepped + 1
    stepped = program.meshes["trainer"].all("step")(version)
    pending = [program.channel.push(version=chance.choice([None, version * NAMED]))]
    if "snapshot" in program.options:  # the trainers go on, which the push must not show
        program.stepped += 1
        pending.append(program.meshes["trainer"].all("step_on")())
    served = program.meshes["sampler"].all("serve")()
    with _all_read([*pending, served]):  # right behind a failed push, torn weights are likeliest
        stepped.result()
        program.push_begins.set()
        for future in pending:
            future.result()
    program.pushed = version
    _check_served(program, served, version)
    program.channel.verify().result()


def serve(program, chance):
    least = program.pushed
    _check_served(program, program.meshes["sampler"].all("serve")(), least)


def read(program, chance):
    program.meshes["sampler"].all("keep_reading")().result()


def _check_served(program, served, least):
    versions = served.result()
    if not all(least <= version <= program.stepped for version in versions):
        raise WrongValue(f"stale weights: versions {versions} are served after a push of {least}")


_SHARED = [small_rows, large_rows, shared_rows, mesh_to_mesh, stream, call_from_a_worker]
# asyncio handles Ctrl-C in its own way, so it stays off the main thread.
LANES = {"main": [*_SHARED, push], "side": [*_SHARED, async_calls, serve, read]}
