"""What drivers under Ray have in common, and a look at what they leave."""

import os
import site
import time
import venv

import psutil
from host_programs import each
from prelude import raised, spawn

import shoal


def hosts(mesh):
    return each(mesh, lambda: shoal.context().host)


def variable(mesh, name):
    return each(mesh, lambda: os.environ.get(name))


def masks(mesh):
    return variable(mesh, "CUDA_VISIBLE_DEVICES")


def refusal(*shape, **options):
    return str(raised(shoal.PlacementError, spawn, *shape, **options))


def until_free(**amounts):
    import ray

    while any(ray.available_resources().get(name, 0) != amount for name, amount in amounts.items()):
        time.sleep(0.02)


def groups():
    import ray

    return [one for one in ray.util.placement_group_table().values() if one["state"] != "REMOVED"]


def of_shoal(machine):
    """Its guards, host daemons, agents and workers."""
    found = []
    for pid in machine.processes():
        try:
            words = psutil.Process(pid).cmdline()
        except psutil.NoSuchProcess:
            continue
        if any("shoal._engines" in word or word.endswith(("shoal-agent", "boot.py")) for word in words):
            found.append(pid)
    return found


def inner_environment(folder):
    """Returns its interpreter, which finds all that this one does after what it has itself."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    lines = [f"import site; site.addsitedir({outer!r})\n" for outer in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    return folder / "bin/python"
