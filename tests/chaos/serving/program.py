"""The driver under test."""

import random
import sys
import threading
from pathlib import Path

from shoal import weights

from ..program import CHANNEL_OPTIONS, BaseProgram, start_in
from .actors import Client, Member, Model
from .ledger import Ledger
from .traffic import LANES, RANKS, SERVERS, new_name, note_taken

GRACE = 2  # seconds, in which a host that leaves hands its items on


class Program(BaseProgram):
    def __init__(self, cluster, chance, place):
        super().__init__(LANES)
        self.ledger, self.sessions = Ledger(Path("ledger").absolute()), {}
        self.queue = cluster.queue("items", items=chance.choice([8, 64]))
        self.idle_queue = cluster.queue("idle")
        self.started = {}  # by faults: the futures that they will come back for
        self.meshes, self.pools = {}, {}
        options = {"threads": 1, "hosts": None if place == "local" else 2}
        if chance.random() < 0.9:  # a fork is much the cheaper start
            options["preload"] = [Member.__module__]

        def add(name, actor, *arguments, limit=None):
            spawn = cluster.spawn(actor, {"dp": 2, "tp": RANKS[name]}, name=name, **options)
            self.meshes[name] = spawn(self.ledger, name, *arguments)
            self.pools[name] = self.meshes[name].pool("dp", limit=limit)

        for name in SERVERS:
            add(name, Member, limit=chance.choice([None, 1, 3]))
        add("clients", Client, dict(self.pools), self.queue)

        trainer = cluster.spawn(Model, name="trainer", **options | {"hosts": None})(self.ledger, "trainer")
        self.meshes["trainer"] = trainer
        self.channels, self.pushed = {}, dict.fromkeys(SERVERS, 0)
        for name in SERVERS:
            chosen = {option: value for option, value in CHANNEL_OPTIONS.items() if chance.random() < 0.3}
            self.channels[name] = weights.connect(trainer, "weights", self.pools[name], "weights", **chosen)

    def count_serving(self):
        """For each pool, its size and the members that answer."""
        return {name: [len(pool), len(pool.all("pid")().result())] for name, pool in self.pools.items()}

    def laggards(self, pushed):
        """The pools in which a member has less than that version."""
        return [name for name in pushed if min(self.pools[name].all("version")().result()) < pushed[name]]

    def empty_the_queue(self):
        while items := self.queue.take(8).result():
            note_taken(self.ledger, new_name(), items)
        self.ledger.write("lost", self.queue.lost)


def main(seed, place, _carrier):
    with start_in(place, GRACE) as cluster:
        program = Program(cluster, chance := random.Random(seed), place)
        lanes = [
            threading.Thread(target=program.keep_up, args=(lane, random.Random(chance.random())), daemon=True)
            for lane in LANES
        ]
        for lane in lanes:
            lane.start()
        program.take_orders()
        program.queue.close()
        for lane in lanes:
            lane.join()
        program.empty_the_queue()


if __name__ == "__main__":
    main(*sys.argv[1:])
