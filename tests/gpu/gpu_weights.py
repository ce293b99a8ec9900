"""The model of sharded_model.py, pushed through a channel."""

from gpu_actors import PATIENCE, run
from sharded_model import allocate, shards, spoil, train, verify

from shoal import weights


class Channel:
    """Two meshes, newly allocated and connected."""

    def __init__(self, source, given, target, taken):
        self.source, self.given, self.target = source, given, target
        run(source, allocate, given)
        run(target, allocate, taken)
        self._channel = weights.connect(source, shards, target, shards)

    def push(self):
        self._channel.push().result(PATIENCE)

    def close(self):
        self._channel.close()

    def step(self, version):
        run(self.source, train, version)
        run(self.target, spoil)
        self.push()
        run(self.target, verify, self.given, version)
