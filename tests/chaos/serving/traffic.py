"""The exchanges that the driver and the clients keep up. `end` is either of those."""

import contextlib
import itertools
import os
import time

import shoal

from ..actors import WrongValue

RANKS = {"plain": 1, "async": 1, "wide": 2, "clients": 1}  # in a member of each pool
SERVERS = ("plain", "async", "wide")
SIZES = (10, 10, 10, 3000, 100_000)  # of arguments and items: in a frame, and in the arena

_numbers = itertools.count()


def new_name():
    return f"{os.getpid()}.{next(_numbers)}"


def method_for(pool, name, chance):
    return f"{name}_async" if pool == "async" or (pool == "wide" and chance.random() < 0.5) else name


def filling(name, size):
    return name.encode() * (size // len(name) + 1)


@contextlib.contextmanager
def ending(end, pool, call):
    """Writes down how the call that the block waits for has ended."""
    try:
        yield
    except shoal.Error as error:
        end.ledger.write("failed", call, type(error).__name__, error.started)
        raise
    end.ledger.write("returned", call, RANKS[pool])


def each(function, values):
    """Leaves no future unread, whichever fail."""
    errors = []
    for value in values:
        try:
            function(*value)
        except shoal.Error as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _echo(end, chance, pool, names, key=None):
    def check(name, size, future):
        with ending(end, pool, name):
            if future.result() != (name, filling(name, size)):
                raise WrongValue(f"wrong result: of call {name}")

    def make(name, size):
        call = end.pools[pool].call(method_for(pool, "echo", chance), key=key)
        return name, size, call(name, filling(name, size), chance.uniform(0, 0.004))

    each(check, [make(name, chance.choice(SIZES)) for name in names])


def calls(end, chance):
    _echo(end, chance, chance.choice(SERVERS), [new_name() for _ in range(chance.randint(1, 8))])


def keyed_calls(end, chance):
    """A key lasts through many faults, so `KeyMoved` may come long after its cause."""
    pool = chance.choice(SERVERS)
    key, turns = end.sessions.setdefault(pool, (new_name(), itertools.count()))
    with contextlib.suppress(shoal.KeyMoved):
        _echo(end, chance, pool, [f"{key}/{next(turns)}" for _ in range(chance.randint(1, 3))], key)
    if chance.random() < 0.02:
        end.pools[pool].release(end.sessions.pop(pool)[0])


def call_to_all(end, chance):
    pool = chance.choice(SERVERS)
    if len(pids := end.pools[pool].all("pid")().result()) != len(set(pids)):
        raise WrongValue(f"a member of pool {pool} has answered twice: {pids}")


def cancelled_call(end, chance):
    pool, name = chance.choice(SERVERS), new_name()
    future = end.pools[pool].call(method_for(pool, "echo", chance))(name, None)
    if future.cancel():
        end.ledger.write("failed", name, "cancel()", False)
    else:
        with ending(end, pool, name):
            future.result()


def stream(end, chance):
    pool, name, length = chance.choice(SERVERS), new_name(), chance.randint(1, 40)
    wanted = chance.choice([length + 1, chance.randint(1, length)])
    with contextlib.closing(end.pools[pool].stream(method_for(pool, "count", chance))(name, length)) as items:
        if (got := list(itertools.islice(items, wanted))) != list(range(length))[:wanted]:
            raise WrongValue(f"wrong stream: {got}, for {wanted} of {length}")


def puts(end, chance):
    def finish(name, put):
        if chance.random() < 0.1 and put.cancel():
            end.ledger.write("withdrawn", name)
        else:
            put.result()
            end.ledger.write("put", name)

    names = [new_name() for _ in range(chance.randint(1, 4))]
    sizes = chance.choices(SIZES, k=len(names))
    items = [(name, size, filling(name, size)) for name, size in zip(names, sizes, strict=True)]
    with contextlib.suppress(shoal.QueueClosed):
        each(finish, [(item[0], end.queue.put(item)) for item in items])
    time.sleep(0.003)


def note_taken(ledger, take, items):
    ledger.write("took", take, [name for name, *_ in items])
    if wrong := [name for name, size, content in items if content != filling(name, size)]:
        raise WrongValue(f"wrong items: {wrong}")
    numbers = [tuple(map(int, name.split("."))) for name, *_ in items]
    if sorted(numbers) != sorted(numbers, key=lambda number: number[0]):
        raise WrongValue(f"out of order: one producer's items, in {numbers}")


def take(end, chance):
    """It holds the served take for a moment, in which a death must consume nothing."""
    name, count = new_name(), chance.randint(1, 6)
    (future,) = shoal.as_completed([end.queue.take(count)])
    time.sleep(chance.uniform(0, 0.004))
    end.ledger.write("reading", name, count)
    items = []
    try:
        items = future.result()
    finally:
        note_taken(end.ledger, name, items)


def take_given_up(end, chance):
    future = end.queue.take(chance.randint(1, 6))
    time.sleep(chance.uniform(0, 0.002))
    if chance.random() < 0.5 and not future.cancel():
        raise WrongValue("a take that was never read could not be cancelled")


def take_into_a_call(end, chance):
    name, count = new_name(), chance.randint(1, 3)
    end.ledger.write("reading", name, count)
    future = end.pools["plain"].call("read")(name, shoal.after(end.queue.take(count)))
    time.sleep(chance.uniform(0, 0.001))
    if chance.random() < 0.3 and future.cancel():
        end.ledger.write("failed", name, "cancel()", False)
    else:
        with ending(end, "plain", name):
            future.result()


OF_ANY_PROCESS = [
    calls,
    keyed_calls,
    call_to_all,
    cancelled_call,
    stream,
    puts,
    take,
    take_given_up,
    take_into_a_call,
]


def through_clients(end, chance):
    def wait(name, future):
        with ending(end, "clients", name):
            future.result()

    call, names = end.pools["clients"].call("exchange"), {new_name(): one for one in OF_ANY_PROCESS}
    each(wait, [(name, call(name, names[name].__name__)) for name in chance.sample(list(names), len(names))])


def push(program, chance):
    """A trainer that was restarted since its step pushes another stamp."""
    pool, stamp, trainer = chance.choice(SERVERS), next(_numbers), program.meshes["trainer"]
    trainer.restart(only_dead=True)  # new members may have nobody else to feed them
    trainer.all("step")(stamp).result()
    program.pushed[pool] = version = program.channels[pool].push().result().version
    moment = time.monotonic()
    is_the_same = trainer.one("stamp")().result() == stamp
    program.ledger.write("pushed", pool, version, stamp if is_the_same else None, moment)
    time.sleep(chance.uniform(0, 0.02))


# Puts and takes have a thread each, so that neither waits for ever.
LANES = {
    "calls": [calls, keyed_calls, call_to_all, cancelled_call, stream],
    "puts": [puts],
    "takes": [take, take_given_up, take_into_a_call],
    "clients": [through_clients],
    "pushes": [push],
}
