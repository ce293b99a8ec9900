"""A channel into a pool, in the pusher and in the workers. Its coordinator is in shoal/_cluster/pools."""
