"""A job's manifests: one Indexed Job, which a queue can admit whole, and what its pods meet through."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import yaml

from . import pods
from .api import Object
from .template import BadJob
from .this_pod import PREFIX, REPLACED, TERMINATED, JobSettings

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"

_KUEUE = "kueue.x-k8s.io/"
_OF_THE_JOB = tuple(_KUEUE + key for key in ("queue-name", "priority-class", "max-exec-time-seconds"))
_ELASTIC, _PARTIAL = f"{_KUEUE}elastic-job", f"{_KUEUE}job-min-parallelism"
_GRACE_SECONDS = 35  # a run's default, and time to clean up
_KEPT_SECONDS = 7 * 86400
_MOST_KILLS = 20  # of one index's pods, other than by a disruption
_LONGEST_STEM = 40  # so that a pod's host name, with the suffix and an index, stays within 63
_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"(?=.{1,253}/)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_NAME_RULE = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_ABOUT_THE_POD = {
    "NAME": "metadata.name",
    "NAMESPACE": "metadata.namespace",
    "ADDRESS": "status.podIP",
    "INDEX": f"metadata.annotations['{pods.INDEX}']",
    "FAILURES": f"metadata.annotations['{pods.FAILURES}']",
    "DISRUPTIONS": f"metadata.annotations['{pods.DISRUPTIONS}']",
}


class Request(NamedTuple):
    name: str  # any text
    command: Sequence[str]
    template: Object
    image: str | None
    nodes: int
    max_nodes: int
    resources: Mapping[str, str]  # of each pod
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    variables: Mapping[str, str]
    seconds: int | None
    requeue: bool
    pending_timeout: int
    makes_rbac: bool


class Manifests(NamedTuple):
    settings: JobSettings
    job: Object
    owned: list[Object]  # in the order in which to make them

    def as_yaml(self) -> str:
        return yaml.dump_all([self.job, *self.owned], Dumper=_Dumper, sort_keys=False, width=2**30)


class _Dumper(yaml.SafeDumper):
    """Quotes all but the plainest text, since kubectl and PyYAML differ over words such as y and 1e3."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[A-Za-z/][A-Za-z0-9_./-]+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def manifests_for(request: Request, namespace: str | None) -> Manifests:
    _check_text(request)
    stem = re.sub(r"[^a-z0-9]+", "-", request.name.lower()).strip("-")[:_LONGEST_STEM].rstrip("-")
    name = f"{stem or 'shoal'}-{os.urandom(3).hex()}"
    start = copy.deepcopy(request.template)
    pod = start["spec"]["template"]
    grace = pod["spec"].setdefault("terminationGracePeriodSeconds", _GRACE_SECONDS)
    if type(grace) is not int:
        raise BadJob(f"terminationGracePeriodSeconds is a whole number, not {grace!r}")
    settings = JobSettings(
        name, request.nodes, request.max_nodes, int(request.requeue), grace, request.pending_timeout
    )
    container = _fill_pod(pod, request, settings)

    own = {"app.kubernetes.io/managed-by": "shoal", "app.kubernetes.io/instance": name}
    every = pod["metadata"]["labels"] | dict(request.labels) | own
    pod["metadata"]["labels"] = {key: text for key, text in every.items() if key not in _OF_THE_JOB}
    identity: Object = {"name": name} | ({"namespace": namespace} if namespace else {})
    annotations = start["metadata"]["annotations"] | dict(request.annotations) | {"shoal/name": request.name}
    metadata = identity | {"labels": start["metadata"]["labels"] | every, "annotations": annotations}
    _check_metadata(metadata, request)
    spec = {"ttlSecondsAfterFinished": _KEPT_SECONDS} | _policies(request, container) | start["spec"]
    if request.seconds:
        spec["activeDeadlineSeconds"] = request.seconds
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
    owned = _rendezvous(pod["spec"], request, name) if request.max_nodes > 1 else []
    labels = pod["metadata"]["labels"]
    headed = [
        {"apiVersion": "v1", "kind": "", "metadata": identity | {"labels": labels}} | one for one in owned
    ]
    return Manifests(settings, job, headed)


def _policies(request: Request, container: str) -> Object:
    """The job ends with index 0. A failure policy cannot tell indexes apart, so it goes by exit codes."""

    def on_codes(operator: str, *codes: int) -> Object:
        return {"onExitCodes": {"containerName": container, "operator": operator, "values": list(codes)}}

    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore"} | on_codes("In", TERMINATED),
        {"action": "FailJob"} | on_codes("NotIn", *REPLACED),
    ]
    return {
        "completionMode": "Indexed",
        "completions": request.nodes,
        "parallelism": request.nodes,
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "podFailurePolicy": {"rules": rules},
        "backoffLimitPerIndex": _MOST_KILLS,
        "maxFailedIndexes": 0,
    }


def _fill_pod(pod: Object, request: Request, settings: JobSettings) -> str:
    """Returns the container's name."""
    spec = pod["spec"]
    [container] = spec["containers"]
    container.setdefault("name", "shoal")
    if not (image := request.image or container.get("image")):
        raise BadJob("give --image, or a --pod-template whose container has an image")
    container |= {
        "image": image,
        "command": ["shoal", "pod", "--"],
        "args": [*map(_literal, request.command)],
    }
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    for kind in ("requests", "limits") if request.resources else ():
        container.setdefault("resources", {}).setdefault(kind, {}).update(request.resources)

    given = {name: _literal(value) for name, value in request.variables.items()}
    theirs = [one for one in container.get("env", ()) if one.get("name") not in given]
    if "PYTHONUNBUFFERED" not in [*given, *(one.get("name") for one in theirs)]:
        given["PYTHONUNBUFFERED"] = "1"
    given |= {PREFIX + key.upper(): str(value) for key, value in settings._asdict().items()}
    sources: Object = {key: {"fieldRef": {"fieldPath": path}} for key, path in _ABOUT_THE_POD.items()}
    sources["CPUS"] = {"resourceFieldRef": {"resource": "requests.cpu"}}
    # The flags' come first, so that the template's can refer to them.
    container["env"] = [
        *({"name": name, "value": value} for name, value in given.items()),
        *({"name": PREFIX + key, "valueFrom": source} for key, source in sources.items()),
        *(one for one in theirs if not str(one.get("name")).startswith(PREFIX)),
    ]

    mounts = container.setdefault("volumeMounts", [])
    if not any(str(mount.get("mountPath")).rstrip("/") == "/dev/shm" for mount in mounts):
        # NCCL and DataLoader need more than the 64 MiB that a container gets.
        mounts.append({"name": "shoal-shm", "mountPath": "/dev/shm"})
        spec.setdefault("volumes", []).append({"name": "shoal-shm", "emptyDir": {"medium": "Memory"}})
    spec["restartPolicy"] = "Never"
    spec.setdefault("enableServiceLinks", False)
    pod["metadata"]["annotations"][pods.CONTAINER] = container["name"]
    return str(container["name"])


def _rendezvous(spec: Object, request: Request, name: str) -> list[Object]:
    """The driver fills the Secret. No pod can start before its account is there, so that comes last."""
    if spec.get("automountServiceAccountToken") is False:
        raise BadJob("the pods find each other through the API, so automountServiceAccountToken must be true")
    spec["automountServiceAccountToken"] = True
    secret = {"kind": "Secret", "type": "Opaque"}
    account = spec.get("serviceAccountName") or spec.get("serviceAccount")
    if not request.makes_rbac:
        if not account:
            raise BadJob("--no-rbac needs a --pod-template with a serviceAccountName")
        return [secret]
    spec["serviceAccountName"] = account or name
    rules = [
        {
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": [name],
            "verbs": ["list", "watch", "patch"],
        },
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
    ]
    if request.max_nodes > request.nodes:
        rules.append(
            {"apiGroups": ["batch"], "resources": ["jobs"], "resourceNames": [name], "verbs": ["patch"]}
        )
    rbac = "rbac.authorization.k8s.io"
    role = {"apiVersion": f"{rbac}/v1", "kind": "Role", "rules": rules}
    binding = {
        "apiVersion": f"{rbac}/v1",
        "kind": "RoleBinding",
        "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account or name}],
    }
    return [secret, role, binding, *([] if account else [{"kind": "ServiceAccount"}])]


def _literal(text: str) -> str:
    """The kubelet expands $(NAME) in arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _check_text(request: Request) -> None:
    pairs = [*request.variables.items(), *request.annotations.items()]
    for text in [request.name, request.image or "", *request.command, *(x for pair in pairs for x in pair)]:
        if re.search(r"[\ud800-\udfff]", text):
            raise BadJob(f"Kubernetes carries only UTF-8 text, which {os.fsencode(text)!r} is not")
    for name in request.variables:
        if name.startswith(PREFIX) or not re.fullmatch(r"[A-Za-z_.-][A-Za-z0-9_.-]*", name):
            raise BadJob(
                f"{name!r} cannot be a variable's name: use letters, digits and '_', and not {PREFIX}"
            )


def _check_metadata(metadata: Object, request: Request) -> None:
    labels, annotations = metadata["labels"], metadata["annotations"]
    for kind, pairs in ("label", labels), ("annotation", annotations):
        for key, value in pairs.items():
            if not re.fullmatch(f"({_DOMAIN}/)?{_NAME}", key):
                raise BadJob(f"{key!r} cannot be a {kind}'s key, which has {_NAME_RULE}, after any DOMAIN/")
            if not isinstance(value, str):
                raise BadJob(f"the {kind} {key} must be text, not {value!r}. Put it in quotes")
    for key, value in labels.items():
        if value and not re.fullmatch(_NAME, value):
            raise BadJob(
                f"the label {key} cannot be {value!r}: it has {_NAME_RULE}. --annotation takes any text"
            )
    if _PARTIAL in annotations:
        raise BadJob(f"a run waits for all its pods, so it cannot be admitted in part, as {_PARTIAL} allows")
    if QUEUE_LABEL in labels and request.max_nodes > request.nodes and annotations.get(_ELASTIC) != "true":
        raise BadJob(
            "Kueue stops a job whose size changes, unless it is elastic. Leave out --max-nodes or, if the "
            f"cluster has Kueue's ElasticJobsViaWorkloadSlices on, add --annotation {_ELASTIC}=true"
        )
