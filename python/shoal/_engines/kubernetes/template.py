"""Reads the user's pod template."""

import json
from pathlib import Path
from typing import Any

import yaml

from .api import Object

# They tie a manifest that `kubectl get` printed to the job that it came from.
_OF_ANOTHER_JOB = ("batch.kubernetes.io/", "controller-uid", "job-name", "kubectl.kubernetes.io/last-applied")
_KEPT_OF_A_JOB = ("activeDeadlineSeconds", "suspend", "ttlSecondsAfterFinished")
_TOP_KEYS = {"apiVersion", "kind", "metadata", "spec", "status", "template"}
_LISTS = ("containers", "initContainers", "volumes", "env", "volumeMounts")


class BadJob(ValueError):
    """The message is one line, for the user."""


class _Loader(yaml.SafeLoader):
    """As kubectl reads YAML: a date is text, and a key is given once."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise BadJob(f"line {key.start_mark.line + 1} sets {key.value!r} a second time")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_template(path: Path | None) -> Object:
    """As the start of a Job, with every part there that is to be added to."""
    if path is None:
        return _as_job({"containers": [{}]})
    try:
        data = path.read_bytes()
        is_json = path.suffix.casefold() == ".json"
        found = [json.loads(data, object_pairs_hook=_once)] if is_json else list(yaml.load_all(data, _Loader))
        if len(documents := [one for one in found if one is not None]) != 1:
            raise BadJob(f"it has {len(documents)} manifests, and must have one")
        return _as_job(_without_nulls(documents[0]))
    except OSError as error:
        raise BadJob(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, yaml.YAMLError) as error:
        why = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise BadJob(f"cannot use the pod template {path}: {why}") from None


def _as_job(document: object) -> Object:
    if not isinstance(document, dict):
        raise BadJob("it must be a Pod, a PodTemplate, a Job, or a pod's spec")
    if "kind" not in document and not document.keys() & {"metadata", "spec", "template"}:
        document = {"spec": document}
    if unknown := [key for key in document if key not in _TOP_KEYS]:
        raise BadJob(f"{unknown[0]!r} is no field of a manifest. Check its spelling and its indentation")
    if (kind := document.get("kind", "Pod")) not in ("Pod", "PodTemplate", "Job"):
        raise BadJob(f"its kind is {kind!r}, and must be Pod, PodTemplate or Job")
    job = document if kind == "Job" else {}
    pod = _part(_part(job, "spec"), "template") if job else _part(document, "template") or document
    spec = _part(pod, "spec")
    spec["containers"] = spec.get("containers") or [{}]
    for holder in [spec, *(spec["containers"] if isinstance(spec["containers"], list) else ())]:
        for key in _LISTS if isinstance(holder, dict) else ():
            if not isinstance(items := holder.get(key, []), list) or not all(type(x) is dict for x in items):
                raise BadJob(f"{key} must be a list, each of whose items has fields such as a name")
    if len(spec["containers"]) > 1:
        raise BadJob(
            f"it has {len(spec['containers'])} containers, and a pod ends only when all have. "
            "Move the sidecars to initContainers, with `restartPolicy: Always`"
        )
    for key in "limits", "requests":
        _part(_part(spec["containers"][0], "resources"), key)
    kept = {key: value for key, value in _part(job, "spec").items() if key in _KEPT_OF_A_JOB}
    metadata = _metadata(job)
    if namespace := _part(document, "metadata").get("namespace"):
        metadata["namespace"] = str(namespace)
    return {"metadata": metadata, "spec": kept | {"template": {"metadata": _metadata(pod), "spec": spec}}}


def _metadata(owner: Object) -> Object:
    metadata = _part(owner, "metadata")
    for key in "spec", "containers":
        if key in metadata:
            raise BadJob(f"{key} is inside metadata. Check its indentation")
    return {
        kind: {
            key: text for key, text in _part(metadata, kind).items() if not key.startswith(_OF_ANOTHER_JOB)
        }
        for kind in ("labels", "annotations")
    }


def _part(owner: Object, key: str) -> Object:
    if not isinstance(part := owner.get(key, {}), dict):
        raise BadJob(f"{key} must have fields, as in `name: value`, but is {part!r:.60}")
    return part


def _without_nulls(value: object) -> object:
    """Kubernetes takes a key with no value as absent. This also parts what YAML's anchors have joined."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _once(pairs: list[tuple[str, object]]) -> Object:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise BadJob(f"it sets {repeated[0]!r} a second time")
    return dict(pairs)
