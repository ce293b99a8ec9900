"""The API server, through the official client. Objects stay as the JSON that it speaks."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import quote

from shoal._errors import Error
from shoal._util import timeouts

try:
    import urllib3
    from kubernetes import client, config
except ImportError:
    raise Error("the Kubernetes engine needs its client. Run: pip install 'shoal[kubernetes]'") from None

Object = dict[str, Any]

_GROUPS = {
    "jobs": "/apis/batch/v1",
    "roles": "/apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "/apis/rbac.authorization.k8s.io/v1",
}
_BUSY = 429, 500, 502, 503, 504


class ApiError(Error):
    """Its `status` is HTTP's, or 0 if there was no answer. To users it is only a `shoal.Error`."""

    __module__, __qualname__ = "shoal", "Error"

    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


class Api:
    """Within one namespace. A path is as in "pods" or "pods/NAME/log"."""

    def __init__(self, configuration: client.Configuration, namespace: str) -> None:
        configuration.keep_alive = True  # or a silent stream could hide a dead connection
        configuration.retries = urllib3.Retry(
            total=3,
            backoff_factor=0.25,
            status_forcelist=_BUSY,
            allowed_methods=["GET", "PATCH", "DELETE"],
            raise_on_status=False,
        )
        self.namespace, self.server = namespace, configuration.host
        self._client = client.ApiClient(configuration)

    @classmethod
    def from_kubeconfig(cls, context: str | None, namespace: str | None) -> Self:
        """As kubectl does, which in a pod with no kubeconfig uses the pod's own account."""
        files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        if not any(map(os.path.exists, files.split(os.pathsep))):
            if context or os.environ.get("KUBECONFIG") or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise Error(f"there is no kubeconfig at {files}. Set KUBECONFIG to your cluster's.")
            return cls.in_pod(namespace)
        configuration = client.Configuration()
        try:
            merged = config.kube_config.KubeConfigMerger(files).config
            loader = config.kube_config.KubeConfigLoader(merged, context, config_base_path=None)
            loader.load_and_set(configuration)
        except Exception as error:  # YAML's, the file's, or the client's own
            raise Error(f"cannot use the kubeconfig {files}: {' '.join(str(error).split())}") from None
        return cls(
            configuration, namespace or loader.current_context["context"].get("namespace") or "default"
        )

    @classmethod
    def in_pod(cls, namespace: str | None) -> Self:
        configuration = client.Configuration()
        try:
            config.load_incluster_config(configuration)
            if not namespace:
                folder = os.path.dirname(config.incluster_config.SERVICE_TOKEN_FILENAME)
                with open(os.path.join(folder, "namespace")) as file:
                    namespace = file.read()
        except (config.ConfigException, OSError) as error:
            raise Error(f"this pod has no way to the API server: {error}") from None
        configuration.proxy = None  # a pod's HTTPS_PROXY is for the world outside
        return cls(configuration, namespace)

    def get(self, path: str, **query: object) -> Object:
        return self._ask("GET", path, None, query)

    def create(self, path: str, body: Object, **query: object) -> Object:
        """Refuses a misspelt field, which the server would otherwise drop."""
        return self._ask("POST", path, body, {"fieldValidation": "Strict", **query})

    def patch(self, path: str, body: Object) -> Object:
        return self._ask("PATCH", path, body, {})

    def delete(self, path: str, **query: object) -> None:
        self._ask("DELETE", path, None, {"propagationPolicy": "Background", **query})

    def lines(self, path: str, **query: object) -> Iterator[bytes]:
        """Of a stream, as they come. Only the last can lack its newline, and only if the stream was whole."""
        with self._open("GET", path, None, query, None) as response:
            rest = b""
            for data in response.stream():
                *whole, rest = (rest + data).split(b"\n")
                yield from (line + b"\n" for line in whole)
        if rest:
            yield rest

    def _ask(self, method: str, path: str, body: Object | None, query: dict[str, object]) -> Object:
        with self._open(method, path, body, query, timeouts.SCHEDULER_ANSWER) as response:
            try:
                answer: Object = json.loads(response.data)
            except ValueError:
                raise ApiError(f"{self.server} does not answer as a Kubernetes API server does") from None
        return answer

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, body: Object | None, query: dict[str, object], patience: float | None
    ) -> Iterator[urllib3.HTTPResponse]:
        group = _GROUPS.get(path.partition("/")[0], "/api/v1")
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            request = self._client.param_serialize(
                method,
                path if path.startswith("/") else f"{group}/namespaces/{quote(self.namespace, '')}/{path}",
                query_params=list(query.items()),
                header_params={"Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
            )
            limits = timeouts.SCHEDULER_ANSWER, patience
            with self._client.call_api(*request, _request_timeout=limits).response as response:
                if response.status >= 300:
                    raise ApiError(f"Kubernetes refused: {_message_in(response)}", response.status)
                yield response
        except (urllib3.exceptions.HTTPError, client.ApiException, config.ConfigException, OSError) as error:
            cause = getattr(error, "reason", None) or error
            raise ApiError(f"cannot reach the Kubernetes API server at {self.server}: {cause}") from None


def _message_in(response: urllib3.HTTPResponse) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(response.data)["message"])
    return f"{response.status} {response.reason}"
