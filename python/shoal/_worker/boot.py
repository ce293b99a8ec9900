"""A worker's program: `python boot.py LABEL WORKER_ID ORIGIN`. It finds Shoal where the driver found it."""

import marshal
import os
import sys

if __name__ == "__main__":
    setup = marshal.loads(bytes.fromhex(os.environ.pop("SHOAL_WORKER_SETUP")))
    sys.path[:] = setup["path"]
    label, worker_id, origin = sys.argv[1:]
    del sys.argv[1:]

    from shoal._worker.server import serve

    serve(int(worker_id), int(origin), label, setup)
