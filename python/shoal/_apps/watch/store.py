"""This job's entries in Ray's key-value store."""

import ray
from ray.experimental import internal_kv

_NAMESPACE = b"shoal-watch"


def get(name: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(_key(name), namespace=_NAMESPACE)
    return value


def put(name: str, value: str) -> None:
    internal_kv._internal_kv_put(_key(name), value, namespace=_NAMESPACE)


def claim(name: str) -> bool:
    """True for only one of the job's processes."""
    return not internal_kv._internal_kv_put(_key(f"claim/{name}"), "1", overwrite=False, namespace=_NAMESPACE)


def _key(name: str) -> bytes:
    return f"{ray.get_runtime_context().get_job_id()}/{name}".encode()
