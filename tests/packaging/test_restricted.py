"""The filter under which `make test-restricted` runs the suite."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "restricted.py"
COPY = """
import ctypes, os, struct, sys
source, target = ctypes.create_string_buffer(8), ctypes.create_string_buffer(8)
here, there = (struct.pack("PN", ctypes.addressof(buffer), 8) for buffer in (source, target))
one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
copied = getattr(ctypes.CDLL(None, use_errno=True), sys.argv[1])(os.getpid(), here, one, there, one, flags)
print("copied" if copied == 8 else os.strerror(ctypes.get_errno()))
"""


@pytest.mark.parametrize("call", ["process_vm_readv", "process_vm_writev"])
def test_the_call_is_denied_to_descendants(call):
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", COPY, call]
    if subprocess.check_output(command, text=True) != "copied\n":
        pytest.skip(f"{call} is denied already")
    denied = subprocess.check_output([sys.executable, SCRIPT, *command], text=True)
    assert denied == "Operation not permitted\n"
