"""The job's Secret, which holds how to join each run that the driver's pod has going.

Pods read it through the API, since a mounted Secret can lag by a minute or more.
"""

import base64
import contextlib

from .api import Api, ApiError
from .this_pod import ThisPod
from .watch import Watch


def publish(api: Api, pod: ThisPod, run: str, join_config: bytes) -> None:
    """Also drops what an earlier driver's pod has left."""
    found = api.get("secrets", fieldSelector=f"metadata.name={pod.settings.job}")["items"]
    left = {key: None for one in found for key in one.get("data", ()) if not key.startswith(f"{pod.name}.")}
    data = left | {f"{pod.name}.{run}": base64.b64encode(join_config).decode()}
    api.patch(f"secrets/{pod.settings.job}", {"data": data})


def withdraw(api: Api, pod: ThisPod, run: str) -> None:
    with contextlib.suppress(ApiError):  # a deleted job takes the Secret along
        api.patch(f"secrets/{pod.settings.job}", {"data": {f"{pod.name}.{run}": None}})


class JoinConfigs:
    def __init__(self, api: Api, pod: ThisPod) -> None:
        self._watch = Watch(api, "secrets", fieldSelector=f"metadata.name={pod.settings.job}")

    @property
    def trouble(self) -> ApiError | None:
        return self._watch.trouble

    def by_run(self) -> dict[str, bytes]:
        present = [one for one in self._watch.objects() if "gone" not in one]
        return {key: base64.b64decode(text) for one in present for key, text in one.get("data", {}).items()}
