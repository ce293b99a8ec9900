"""What the programs that run the cases through a framework share. They run only on a test host."""

import json
import re
import sys
from pathlib import Path

import ray
from cases import CASES, REFUSED, section

import shoal


def report(framework, workers, run, refusal, **more):
    """Writes what came of each case to the file that the command line names."""
    outcomes = []
    for case in CASES[framework]:
        ray.get([worker.begin.remote(rank, case.shape) for rank, worker in enumerate(workers)])
        try:
            result = run(case)
        except refusal as error:
            if isinstance(error, ray.exceptions.RayError):  # a worker's failure is no refusal
                raise
            result = REFUSED
        outcomes.append({"received": ray.get([w.received.remote() for w in workers]), "result": result})
    Path(sys.argv[1]).write_text(json.dumps({"cases": outcomes, **more}))


class Runner:
    def apply(self, piece, function):
        return function(piece)


def through_shoal(framework, batch, describe, **names):
    """Describes the pieces of the framework's own batch, and the rejoined whole, after the page's advice."""
    for block in re.findall(r"^```py\n(.*?)^```$", section(framework), re.M | re.S):
        exec(block, {"shoal": shoal, **names})
    with shoal.start("local") as cluster:
        mesh = cluster.spawn(Runner, 2)()
        pieces = mesh.all(Runner.apply)(shoal.rows(batch), lambda piece: piece).result()
        joined = mesh.map(Runner.apply)(batch, lambda piece: piece).result()
        assert all(isinstance(part, type(batch)) for part in [*pieces, joined])
        return [describe(part) for part in [*pieces, joined]]
