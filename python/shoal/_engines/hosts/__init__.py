"""A run's hosts: the driver's registry of them, and the daemon and agent on each."""
