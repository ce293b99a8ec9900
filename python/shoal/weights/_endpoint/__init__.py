"""A push's ends: `Sender`, `Receiver`, and the `Channel` that runs them in workers."""
