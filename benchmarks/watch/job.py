"""A stock Ray job with one actor. For each number on stdin, it makes that many empty calls."""

import sys

from benchmarks.systems.ray_actors import Group


def main() -> None:
    group = Group(1)
    call = group.call_one()
    print(*group.pids(), flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            call()
        print("done", flush=True)
    group.stop()


if __name__ == "__main__":
    main()
