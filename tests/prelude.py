"""What the tests' programs have in common. scripting.py copies into each script the parts that it uses."""

import os
import time

import shoal

cluster = None


class Actor:
    def run(self, function, *args):
        return function(*args)


def start(starter=shoal.start, /, **options):
    """Starts the cluster that `spawn` uses from now on."""
    global cluster
    cluster = starter(**options)
    return cluster


def spawn(shape=1, actor=Actor, arguments=(), **options):
    return cluster.spawn(actor, shape, **options)(*arguments)


def forever(word=None):
    if word:
        os.write(1, f"{word}\n".encode())
    while True:
        time.sleep(1)


def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.002)


def touch(file):
    open(file, "w").close()


def step(word):
    """Tells the test how far the program is, and waits to be sent on."""
    print(word, flush=True)
    input()


def error_of(future):
    try:
        future.result()
    except Exception as error:
        return error


def raised(kind, function, /, *args, **options):
    """In place of `pytest.raises`, since pytest takes long to import."""
    try:
        function(*args, **options)
    except kind as error:
        return error
    raise AssertionError(f"it raised no {kind.__name__}")
