"""Drivers for the tests of engines: `python host_programs.py FUNCTION [JSON_ARGUMENT...]`."""

import contextlib
import json
import os
import re
import signal
import sys
import time

import shoal


def command(program, *arguments, python=sys.executable):
    return [python, __file__, program.__name__, *map(json.dumps, arguments)]


def shown(output):
    return [json.loads(text) for text in re.findall(r"(?m)^shown (.*)", output)]


def show(value):
    os.write(1, f"shown {json.dumps(value)}\n".encode())


def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.01)


class Actor:
    def run(self, function, *args):
        return function(*args)

    def __shoal_shutdown__(self):
        if folder := os.environ.get("FAREWELLS"):
            open(os.path.join(folder, shoal.context().mesh), "w").close()


def each(mesh, function, *args):
    return mesh.all("run")(function, *args).result()


def places(mesh):
    return each(mesh, lambda: ":".join([shoal.context().host, *shoal.context().gpus]))


def refusal(action):
    try:
        action()
    except shoal.Error as error:
        return str(error)
    raise AssertionError("it was not refused")


def hold_gpus(name, workers, after="."):
    """With a fork that outlives it, as a data loader may."""
    cluster = shoal.start(name=name)
    wait_for(after)
    try:
        mine = places(cluster.spawn(Actor, workers, name="trainer", gpus=1)())
    except shoal.PlacementError as error:
        return show(str(error))
    if os.fork():
        show({"pid": os.getpid(), "places": mine})
    return signal.pause()


def checkpoint_at_sigterm(seconds, options):
    with shoal.start(**options) as cluster:
        try:
            with shoal.uninterrupted():
                mesh = cluster.spawn(Actor, 2, hosts="all")().ready()
            show("training")
            while True:
                time.sleep(1)
        except shoal.Terminated:
            each(mesh, time.sleep, seconds)
            show(["saved", *places(mesh)])
            raise


def outlast_an_earlier_runs_grace():
    shoal.start(grace=0.1)
    checkpoint_at_sigterm(0.5, {})


def resume_or_checkpoint(options):
    if "SLURM_RESTART_COUNT" in os.environ:
        return show("resumed")
    return checkpoint_at_sigterm(0, options)


def show_steps():
    with shoal.start() as cluster:
        show(each(cluster.spawn(Actor, 2, hosts=2)(), os.getenv, "SLURM_STEP_ID"))


def use_every_component(gpus):
    with shoal.start(lost_after=3) as cluster:
        mesh = cluster.spawn(Actor, gpus, gpus=1)()
        show(places(mesh))
        refusal(mesh[-1].all("run")(time.sleep, 600).result)
    show("stopped")
    signal.pause()


def lose_the_launcher(python):
    import psutil
    import ray

    ray.init(runtime_env={"py_executable": python})
    with shoal.start() as cluster:
        mesh = cluster.spawn(Actor, ray={"labels": {"zone": "b"}})().ready()
        [launcher] = cluster._controller.engine._hosts._launchers.values()
        [node] = each(mesh, os.readlink, "/proc/self/ns/net")
        [parent] = [
            one.parent()
            for one in psutil.process_iter(["cmdline"])
            if "".join(one.info["cmdline"] or ()).startswith("ray::DaemonLauncher")
            and os.readlink(f"/proc/{one.pid}/ns/net") == node
        ]
        show(parent.name())
        ray.kill(launcher)
        with contextlib.suppress(psutil.NoSuchProcess):
            while parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
        each(mesh, time.sleep, 1)  # in which the guard looks four times
        show(places(mesh))


def lose_the_reservation(how):
    import psutil
    import ray

    ray.init()
    group = ray.util.placement_group([{"GPU": 1, "disk": 1}]) if how == "removal" else None
    with shoal.start() as cluster:
        trainer = cluster.spawn(Actor, name="trainer", gpus=1, ray={"placement_group": group})()
        sampler = cluster.spawn(Actor, name="sampler", beside=trainer)()
        reward = cluster.spawn(Actor, name="reward")()
        workers = [psutil.Process(*each(mesh, os.getpid)) for mesh in (trainer, sampler)]
        ray.util.remove_placement_group(group) if group else ray.shutdown()
        psutil.wait_procs(workers)
        show(refusal(lambda: places(sampler)))
        show(refusal(trainer.restart))
        show(sorted(os.listdir(os.environ["FAREWELLS"])))
        show(places(reward))


def preload_on(hosts, module):
    import plain_engine

    with plain_engine.start(with_driver=True) as cluster:
        mesh = cluster.spawn(Actor, hosts, hosts=hosts, preload=[module])()
        show(each(mesh, lambda: sys.modules[module].folder.name))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(json.loads, sys.argv[2:]))
