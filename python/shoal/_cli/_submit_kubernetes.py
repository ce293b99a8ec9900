"""`shoal submit --engine kubernetes`."""

from __future__ import annotations

import argparse
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from shoal._cli import _common
from shoal._cli._common import BadUsage, count, say_of_job

if TYPE_CHECKING:
    from shoal._engines.kubernetes.manifests import Request


def register(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--image", help="the pods' image, which has Shoal and your code")
    add("--pod-template", type=Path, metavar="FILE", help="a Pod or Job in YAML or JSON; flags win")
    add("--memory-per-node", metavar="SIZE", help="memory for each pod, such as 64Gi")
    add("--max-nodes", type=count, metavar="N", help="how many pods the run may grow to (default: --nodes)")
    add("--namespace", metavar="NAME", help="(default: the template's, or else the context's)")
    add("--context", metavar="NAME", help="of the kubeconfig (default: its current one)")
    add("--queue", metavar="NAME", help="Kueue's local queue")
    for flag, text in {
        "--env": "a variable in every pod",
        "--label": "a label of the job and its pods",
        "--annotation": "an annotation of the job",
    }.items():
        add(flag, action="append", default=[], metavar="NAME=VALUE", help=f"{text}; may be repeated")
    add(
        "--pending-timeout",
        type=count,
        default=900,
        metavar="SECONDS",
        help="how long a pod has to be placed and start, not counting time in a queue (default: 900)",
    )
    add("--no-rbac", action="store_true", help="make no Role: the template's account has the permissions")


def run(arguments: argparse.Namespace) -> int:
    from shoal._engines.kubernetes import submission
    from shoal._engines.kubernetes.api import Api
    from shoal._engines.kubernetes.manifests import manifests_for
    from shoal._engines.kubernetes.template import BadJob

    try:
        request = _request(arguments)
        namespace = arguments.namespace or request.template["metadata"].get("namespace")
        manifests = manifests_for(request, namespace)
    except BadJob as error:
        raise BadUsage(str(error)) from None
    if arguments.dry_run:
        print(manifests.as_yaml(), end="")
        return 0
    api, job = Api.from_kubeconfig(arguments.context, namespace), manifests.settings.job
    submission.create(api, manifests)
    if arguments.detach:
        print(job)
        return 0
    try:
        say_of_job(f"submitted job {job}, in the namespace {api.namespace}")
        return submission.Follower(api, manifests.settings, say_of_job, _show).follow()
    except BaseException:
        where = ["--context", arguments.context] * bool(arguments.context) + ["--namespace", api.namespace]
        say_of_job(f"job {job} goes on. To end it: kubectl {shlex.join(where)} delete job {job}")
        raise


def _request(arguments: argparse.Namespace) -> Request:
    from shoal._engines.kubernetes.manifests import QUEUE_LABEL, Request
    from shoal._engines.kubernetes.template import read_template

    command, template = _common.command_of(arguments), read_template(arguments.pod_template)
    if template["spec"]["template"]["spec"]["containers"][0].keys() & {"command", "args"}:
        say_of_job(f"the command after -- takes the place of the one in {arguments.pod_template}")
    if (most := arguments.max_nodes or arguments.nodes) < arguments.nodes:
        raise BadUsage(f"--max-nodes {most} is less than --nodes {arguments.nodes}")
    memory = arguments.memory_per_node
    # A bare number would be bytes, and "m" thousandths of one.
    if memory is not None and not re.fullmatch(r"[0-9]+(\.[0-9]+)?[MGT]i?", memory):
        raise BadUsage(f"--memory-per-node is a size such as 512Mi or 64Gi, not {memory!r}")
    resources = {"cpu": arguments.cpus_per_node, "memory": memory, "nvidia.com/gpu": arguments.gpus_per_node}
    return Request(
        name=arguments.name,
        command=command,
        template=template,
        image=arguments.image,
        nodes=arguments.nodes,
        max_nodes=most,
        resources={name: str(amount) for name, amount in resources.items() if amount},
        labels=_pairs("--label", arguments.label)
        | ({QUEUE_LABEL: arguments.queue} if arguments.queue else {}),
        annotations=_pairs("--annotation", arguments.annotation),
        variables=_pairs("--env", arguments.env),
        seconds=None if arguments.time is None else _seconds(arguments.time),
        requeue=arguments.requeue,
        pending_timeout=arguments.pending_timeout,
        makes_rbac=not arguments.no_rbac,
    )


def _pairs(flag: str, words: list[str]) -> dict[str, str]:
    if odd := [word for word in words if "=" not in word]:
        raise BadUsage(f"{flag} takes NAME=VALUE, not {odd[0]!r}")
    return dict(word.split("=", 1) for word in words)


def _seconds(text: str) -> int:
    """In the forms that sbatch takes, so that the flag means the same under both engines."""
    if found := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text):
        parts = list(map(int, found[2].split(":")))
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        if total := int(found[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False)):
            return total
    raise BadUsage(f"--time is a limit such as 90 (minutes), 12:00:00 or 2-0 (days), not {text!r}")


def _show(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
