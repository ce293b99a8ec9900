"""The filter under which `make test-restricted` runs the suite."""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from scripting import script_of

SCRIPT = Path(__file__).parents[2] / "scripts" / "restricted.py"


def copy_within_itself():
    source, target = ctypes.create_string_buffer(8), ctypes.create_string_buffer(8)
    here, there = (struct.pack("PN", ctypes.addressof(buffer), 8) for buffer in (source, target))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    copied = getattr(ctypes.CDLL(None, use_errno=True), sys.argv[1])(
        os.getpid(), here, one, there, one, flags
    )
    print("copied" if copied == 8 else os.strerror(ctypes.get_errno()))


@pytest.mark.parametrize("call", ["process_vm_readv", "process_vm_writev"])
def test_the_call_is_denied_to_descendants(call):
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", script_of(copy_within_itself), call]
    if subprocess.check_output(command, text=True) != "copied\n":
        pytest.skip(f"{call} is denied already")
    denied = subprocess.check_output([sys.executable, SCRIPT, *command], text=True)
    assert denied == "Operation not permitted\n"
