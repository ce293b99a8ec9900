"""A run in its driver: starting it, and spawning, restarting and stopping its meshes."""
