import os


class Probe:
    def run(self, function, *args):
        return function(*args)


def ask(mesh, function, *args):
    return mesh.all("run")(function, *args).result()


def variables(mesh, *names):
    """By rank: one variable's value, or a tuple of several."""
    found = ask(mesh, lambda: tuple(map(os.getenv, names)))
    return found if names[1:] else [value for (value,) in found]
