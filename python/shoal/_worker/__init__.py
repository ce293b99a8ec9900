"""What runs in a worker. It imports as little as it can, since every import is paid once for each rank."""
