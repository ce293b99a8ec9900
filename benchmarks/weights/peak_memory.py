"""How far this process's resident memory rises, from the kernel's high-water mark."""

import ctypes
from pathlib import Path


def reset_peak() -> int:
    """Returns the bytes that are resident now."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would hide growth
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
