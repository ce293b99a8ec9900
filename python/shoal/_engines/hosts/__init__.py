"""A run's hosts: what each has, the driver's registry of them, and their daemons and agents."""
