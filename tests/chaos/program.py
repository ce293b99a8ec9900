"""The driver under test. It keeps up the traffic, takes orders on stdin, and reports on stdout."""

import base64
import json
import os
import pickle
import random
import sys
import threading
import time
import traceback

import shoal
from shoal import weights

from .actors import Sampler, Trainer
from .traffic import LANES

GRACE = 20  # seconds, which only a driver that ignores SIGTERM would use
LOST_AFTER = 3
CHANNEL_OPTIONS = {"delta": True, "snapshot": True, "transport": "tcp"}  # a run has some of them


def report(**event):
    os.write(1, json.dumps(event).encode() + b"\n")  # one short write, which threads cannot interleave


def describe(error):
    fields = f"[{error.rank}, {error.signal}]" if isinstance(error, shoal.WorkerDied) else ""
    text = f"{type(error).__name__}{fields}: {error}"
    if not isinstance(error, shoal.Error):
        text += "\n" + "".join(traceback.format_exception(error))
    return text[:1500]


def start_in(place, grace):
    start = shoal.start
    if place != "local":
        from hosts.plain_engine import start
    return start(grace=grace, lost_after=LOST_AFTER)


class BaseProgram:
    def __init__(self, lanes):
        self.lanes, self.is_over = lanes, False
        self.epoch = 0  # errors and rounds are reported under the one in which they began

    def keep_up(self, lane, chance):
        while not self.is_over:
            epoch = self.epoch
            for exchange in chance.sample(self.lanes[lane], len(self.lanes[lane])):
                if epoch != self.epoch:
                    break
                try:
                    exchange(self, chance)
                except* Exception as errors:
                    for error in errors.exceptions:
                        report(error=describe(error), exchange=exchange.__name__, epoch=epoch)
                    time.sleep(0.005)
            else:
                report(round=lane, epoch=epoch)

    def take_orders(self):
        # Not sys.stdin, whose lock a daemon thread must not hold at the exit.
        for line in open(0, "rb", closefd=False):  # noqa: SIM115
            try:
                report(answer=pickle.loads(base64.b64decode(line))(self))
            except Exception as error:
                report(refusal=describe(error))
        self.is_over = True


class Program(BaseProgram):
    def __init__(self, cluster, chance, place, carrier):
        super().__init__(LANES)
        options = {"threads": 1}
        if chance.random() < 0.9 or carrier:  # a fork is much the cheaper start
            options["preload"] = ["chaos.actors", "torch"] if carrier else ["chaos.actors"]
        hosts = None if place == "local" else 2
        trainer = cluster.spawn(Trainer, 3, hosts=hosts, **options)(shares=chance.random() < 0.3)
        if place == "chain":  # each trainer's bytes pass along the three hosts that are not its own
            sampler = cluster.spawn(Sampler, 5, hosts=4, **options)(is_replica=True)
        else:
            sampler = cluster.spawn(Sampler, 2, hosts=hosts, **options)(is_replica=False)
        self.meshes = {"trainer": trainer, "sampler": sampler}
        self.stepped = self.pushed = 1
        trainer.all("step")(self.stepped)
        self.options = {name: value for name, value in CHANNEL_OPTIONS.items() if chance.random() < 0.3}
        self.options |= {"transport": carrier} if carrier else {}
        self.channel = weights.connect(trainer, "weights", sampler, "weights", **self.options)
        self.channel.push().result()
        self.push_begins = threading.Event()
        self.survives_ctrl_c = True


def main(seed, place, carrier):
    with start_in(place, GRACE) as cluster:
        program = Program(cluster, chance := random.Random(seed), place, carrier)
        side = "side", random.Random(chance.random())
        threading.Thread(target=program.keep_up, args=side, daemon=True).start()
        threading.Thread(target=program.take_orders, daemon=True).start()
        interrupted = False
        while not program.is_over:
            try:
                if interrupted:
                    report(error="KeyboardInterrupt", exchange="any", epoch=program.epoch)
                program.keep_up("main", chance)
            except KeyboardInterrupt:
                if not (interrupted := program.survives_ctrl_c):
                    raise


if __name__ == "__main__":
    main(*sys.argv[1:])
