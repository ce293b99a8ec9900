"""Runs a command with other processes' memory out of its reach, as many containers do.

    python scripts/restricted.py COMMAND...

A seccomp filter fails process_vm_readv and process_vm_writev with EPERM, in every descendant too.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

DENIED = {"x86_64": (310, 311), "aarch64": (270, 271)}

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000


def deny(numbers):
    # Each step is an operation, how many steps to skip if true and if false, and an operand.
    steps = [(LOAD_WORD, 0, 0, 0)]
    for number in numbers:
        steps += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | errno.EPERM)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0)
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program))


def prctl(option, *arguments):
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (*arguments, 0, 0))):
        sys.exit(f"Cannot install a seccomp filter: {os.strerror(ctypes.get_errno())}.")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if platform.machine() not in DENIED:
        sys.exit(f"The calls' numbers on {platform.machine()} are unknown. Add them to DENIED in {__file__}.")
    deny(DENIED[platform.machine()])
    os.execvp(sys.argv[1], sys.argv[1:])
