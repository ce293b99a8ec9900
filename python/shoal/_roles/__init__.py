"""From the options of `spawn` to the command that starts each worker."""
