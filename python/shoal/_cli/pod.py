"""`shoal pod`."""

import argparse

from shoal._cli import _common

SUMMARY = "What `shoal submit` runs in each Kubernetes pod: the command in the first, or a host."


def register(parser: argparse.ArgumentParser) -> None:
    _common.add_command(parser)


def run(arguments: argparse.Namespace) -> None:
    from shoal._engines.kubernetes.this_pod import this_pod

    if (pod := this_pod()).number:
        from shoal._engines.kubernetes import host_pod

        raise SystemExit(host_pod.main(pod))
    from shoal._engines.kubernetes import driver_pod

    raise SystemExit(driver_pod.main(pod, _common.command_of(arguments)))
