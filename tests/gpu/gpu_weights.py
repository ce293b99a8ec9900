"""The model of sharded_model.py, pushed through a channel."""

from gpu_actors import PATIENCE, run
from sharded_model import allocate, shards, spoil, train, verify

from shoal import weights


class Channel:
    """Two meshes, newly allocated and connected."""

    def __init__(self, source, given, target, taken, *, gives=shards, **options):
        self.source, self.given, self.target = source, given, target
        run(source, allocate, given)
        run(target, allocate, taken)
        self._channel = weights.connect(source, gives, target, shards, **options)

    def push(self):
        """Returns the bytes that it moved."""
        self.report = self._channel.push().result(PATIENCE)
        return self.report.bytes_moved

    def verify(self):
        self._channel.verify().result(PATIENCE)

    def close(self):
        self._channel.close()

    def step(self, version, every=1, spoils=True):
        run(self.source, train, version, every)
        if spoils:
            run(self.target, spoil)
        moved = self.push()
        run(self.target, verify, self.given, version, every)
        return moved
