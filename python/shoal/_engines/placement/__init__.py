"""From the options of `spawn` to a host, GPUs and variables for each rank."""
