"""A process that is asked for its stacks, whatever its threads are doing."""

import ctypes
import os
import threading


def test_threads_that_come_and_go_neither_kill_it_nor_hide_its_main_thread(check):
    def program():
        import sys

        from shoal import _core
        from shoal._worker import stacks

        def descend(depth):
            return depth and descend(depth - 1)

        def churn():
            while True:
                threads = [threading.Thread(target=descend, args=(20,)) for _ in range(4)]
                for step in threading.Thread.start, threading.Thread.join:
                    for thread in threads:
                        step(thread)

        # A call through ctypes lets go of the GIL, so the other threads run during the dump.
        file, send = stacks.serve_in_driver(), getattr(ctypes.CDLL(None), "raise")
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(1000):
            os.ftruncate(file, 0)
            send(_core.STACK_SIGNAL)
            last = os.pread(file, 1 << 20, 0).rpartition(b"(most recent call first):")[2]
            assert b" in <module>\n" in last or sys.version_info >= (3, 13), last

    check(program)
