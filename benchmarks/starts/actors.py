"""The actors that are started. They import next to nothing else."""

import os
import sys


class Idle:
    def whereabouts(self) -> tuple[int, str]:
        return os.getpid(), sys.prefix


class WithTorch(Idle):
    def __init__(self) -> None:
        __import__("torch")
