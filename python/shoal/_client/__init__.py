"""Making calls, in the driver or in a worker: meshes, futures and markers."""
