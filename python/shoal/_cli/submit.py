"""`shoal submit`."""

import argparse

from shoal._cli import _common, _submit_kubernetes, _submit_slurm
from shoal._cli._common import BadUsage, count

SUMMARY = "Run a command as a SLURM or Kubernetes job, and follow its output."

_ENGINES = {"slurm": _submit_slurm, "kubernetes": _submit_kubernetes}


def register(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", choices=list(_ENGINES), default="slurm", help="whose job (default: slurm)")
    add("--nodes", type=count, default=1, metavar="N", help="how many nodes, or pods (default: 1)")
    add("--gpus-per-node", type=count, metavar="N", help="GPUs on each")
    add("--cpus-per-node", type=count, metavar="N", help="CPUs on each (default: the cluster's, often 1)")
    add("--time", metavar="T", help="the time limit, such as 90 (minutes), 12:00:00 or 2-0 (days)")
    add("--name", default="shoal", help="the job's name")
    add("--requeue", action="store_true", help="run it again after preemption, and after SLURM's time limit")
    add("--dry-run", action="store_true", help="print the batch script or the manifests, and submit nothing")
    add("--detach", action="store_true", help="print the job's id, and do not wait")
    for name, engine in _ENGINES.items():
        engine.register(parser.add_argument_group(f"with --engine {name}"))
    _common.add_command(parser)


def run(arguments: argparse.Namespace) -> None:
    for name in _ENGINES.keys() - {arguments.engine}:
        _ENGINES[name].register(theirs := argparse.ArgumentParser())
        for option, default in vars(theirs.parse_args([])).items():
            if getattr(arguments, option) != default:
                raise BadUsage(f"--{option.replace('_', '-')} is an option of --engine {name}")
    if code := _ENGINES[arguments.engine].run(arguments):
        raise SystemExit(code)
