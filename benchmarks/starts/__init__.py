"""How long workers take to start: plain, in an environment, and with a heavy import."""
