"""Each open episode may hold a connection or a file, and the usual soft limit on those is 1,024."""

import contextlib
import resource


def allow_many_open_files() -> None:
    with contextlib.suppress(OSError, ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
