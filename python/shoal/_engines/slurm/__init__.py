"""Runs on the nodes of a SLURM job."""
