"""Stands in for the kubelet and container engine of every node, and runs each bound pod on its test host.

A container is its pod's command as process 1 of new process, mount and host-name namespaces, with this
machine's files for an image. It has its node's address, a real token, its Secrets and its memory limit.
Init containers, probes and other kinds of volume are left out.

Tests ask for faults through a pod's annotations: `test/evict` for the node's own eviction,
`test/miss-sigterm` for a SIGTERM that comes too early to be heard, and `test/break-logs` to have every
stream of its output cut in the middle of a line after that many lines.
"""

import base64
import contextlib
import json
import math
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import psutil
from cgroups import Cgroup
from kubernetes.utils import parse_quantity

from shoal._engines.kubernetes.api import Api, ApiError
from shoal._engines.kubernetes.watch import Watch

IMAGE, IMAGE_WITHOUT_SHOAL = "shoal:test", "bare:test"
PORT = 10250
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
CAPACITY = {"cpu": "4", "memory": "16Gi", "pods": "20", "nvidia.com/gpu": "2"}
HEARTBEAT_SECONDS = 10
LEAST_GRACE_SECONDS = 2


def now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def expand(text, variables):
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda it: "$" if it[1] is None else variables.get(it[1], it[0]), text
    )


class Container:
    def __init__(self, kubelet, pod):
        self.kubelet, self.pod, self.api = kubelet, pod, kubelet.api
        self.name, self.node = pod["metadata"]["name"], kubelet.nodes[pod["spec"]["nodeName"]]
        [self.spec] = pod["spec"]["containers"]
        self.folder = kubelet.folder / "pods" / self.name
        self.lines, self.has_ended = [], False  # each line with its time
        self.process = self.cgroup = None
        threading.Thread(target=self.live, daemon=True).start()

    def asked(self, what):
        return self.pod["metadata"].get("annotations", {}).get(f"test/{what}")

    @property
    def is_deleted(self):
        return "gone" in self.pod or "deletionTimestamp" in self.pod["metadata"]

    def live(self):
        try:
            if self.spec["image"] == IMAGE:
                self.run()
            elif self.spec["image"] == IMAGE_WITHOUT_SHOAL:
                why = f'exec: "{self.spec["command"][0]}": executable file not found in $PATH: unknown'
                self.report("Failed", terminated={"exitCode": 128, "reason": "StartError", "message": why})
            else:
                self.fail_to_pull()
        except ApiError as error:  # as when its job was deleted while it started
            print(self.name, error, flush=True)
        self.has_ended = True
        while not self.is_deleted:
            time.sleep(0.05)
        with contextlib.suppress(ApiError):
            self.api.delete(f"pods/{self.name}", gracePeriodSeconds=0)

    def fail_to_pull(self):
        image = self.spec["image"]
        why = f'failed to pull and unpack image "{image}": failed to resolve reference "{image}": not found'
        self.report("Pending", waiting={"reason": "ErrImagePull", "message": why})
        time.sleep(0.5)
        again = f'Back-off pulling image "{image}": ErrImagePull: {why}'
        self.report("Pending", waiting={"reason": "ImagePullBackOff", "message": again})
        while not self.is_deleted:
            time.sleep(0.05)
        why = "The container could not be located when the pod was terminated"
        self.report(
            "Failed", terminated={"exitCode": 137, "reason": "ContainerStatusUnknown", "message": why}
        )

    def run(self):
        self.report("Pending", waiting={"reason": "ContainerCreating"})
        variables = self.variables()
        command = [expand(word, variables) for word in [*self.spec["command"], *self.spec.get("args", ())]]
        hostname = self.pod["spec"].get("hostname", self.name)
        setup = [f"echo {hostname} > /proc/sys/kernel/hostname", *self.mounts(), *self.limit_memory()]
        spaces = ["unshare", "--pid", "--mount-proc", "--uts", "--kill-child"]
        script = " && ".join([*setup, 'exec "$@"'])
        self.process = subprocess.Popen(
            [
                *self.node["prefix"],
                "setpriv",
                "--pdeathsig=KILL",
                *spaces,
                "sh",
                "-c",
                script,
                "sh",
                *command,
            ],
            env=self.kubelet.image_variables | {"HOSTNAME": hostname, "TMPDIR": str(self.folder)} | variables,
            cwd=self.spec.get("workingDir", self.folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        (reader := threading.Thread(target=self.keep_output)).start()
        self.report("Running", running={"startedAt": now()})
        status, is_out_of_memory = self.supervise()
        reader.join()
        self.has_ended = True
        if self.cgroup:
            self.cgroup.close()
        code = 128 - self.process.returncode if self.process.returncode < 0 else self.process.returncode
        reason = "OOMKilled" if is_out_of_memory else "Error" if code else "Completed"
        ended = {"exitCode": code, "reason": reason, "finishedAt": now()}
        if code and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            ended["message"] = b"".join(line for _, line in self.lines[-80:])[-2048:].decode(errors="replace")
        time.sleep(0.5)  # a kubelet looks at its containers once a second
        self.report("Failed" if code or status else "Succeeded", status, terminated=ended)

    def supervise(self):
        """Returns what to add to the pod's status, and whether it ran out of memory."""
        kill_at, status, is_out_of_memory = math.inf, {}, False
        while self.process.poll() is None:
            if kill_at == math.inf and (self.is_deleted or self.asked("evict")):
                kill_at = math.inf if self.is_deleted else time.monotonic() + LEAST_GRACE_SECONDS
                if not self.asked("miss-sigterm"):
                    self.terminate()
                status = {} if self.is_deleted else self.eviction()
            if self.is_deleted:  # a second deletion can shorten the grace period
                grace = self.pod["metadata"].get("deletionGracePeriodSeconds", 0)
                kill_at = min(kill_at, time.monotonic() + max(grace, LEAST_GRACE_SECONDS))
            is_out_of_memory |= self.is_out_of_memory()
            if is_out_of_memory or time.monotonic() >= kill_at:
                self.process.kill()  # and so its process 1, and so all the rest
            time.sleep(0.05)
        return status, is_out_of_memory or self.is_out_of_memory()

    def terminate(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for first in psutil.Process(self.process.pid).children():
                first.terminate()

    def eviction(self):
        why = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 64Mi. "
        disruption = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
        return {"reason": "Evicted", "message": why, "conditions": [disruption | {"message": why}]}

    def limit_memory(self):
        """The whole container is killed, as a kubelet has it under cgroups version 2."""
        if not (limit := self.spec["resources"].get("limits", {}).get("memory")):
            return []
        self.cgroup = Cgroup("memory")
        self.cgroup.file("memory.limit_in_bytes", "memory.max").write_text(str(int(parse_quantity(limit))))
        self.cgroup.file("memory.oom_control", "memory.oom.group").write_text("1")
        return [f"echo $$ > {self.cgroup.file('cgroup.procs', 'cgroup.procs')}"]

    def is_out_of_memory(self):
        record = self.cgroup.file("memory.oom_control", "memory.events").read_text() if self.cgroup else ""
        return bool(re.search(r"(under_oom|oom_kill) [1-9]", record))

    def variables(self):
        host, port = urlsplit(self.api.server).netloc.split(":")
        found = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
        gpus = int(self.spec["resources"].get("limits", {}).get("nvidia.com/gpu", 0))
        found["CUDA_VISIBLE_DEVICES"] = ",".join(f"GPU-{self.name}-{number}" for number in range(gpus))
        for one in self.spec.get("env", ()):
            source = one.get("valueFrom", {})
            if "fieldRef" in source:
                found[one["name"]] = self.field(source["fieldRef"]["fieldPath"])
            elif "resourceFieldRef" in source:
                kind, resource = source["resourceFieldRef"]["resource"].split(".")
                amount = self.spec["resources"].get(kind, {}).get(resource, 0)
                found[one["name"]] = str(math.ceil(parse_quantity(amount)))
            else:
                found[one["name"]] = expand(one.get("value", ""), found)
        return found

    def field(self, path):
        if keyed := re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", path):
            return self.pod["metadata"][keyed[1]].get(keyed[2], "")
        part, key = path.split(".")
        return self.node["address"] if path == "status.podIP" else self.pod[part][key]

    def mounts(self):
        """A mount's place must be under /run, or be there already."""
        self.folder.mkdir(parents=True)
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        lines = ["mount -t tmpfs none /run"]
        for mount in self.spec["volumeMounts"]:
            volume, source = volumes[mount["name"]], self.folder / mount["name"]
            source.mkdir()
            if mount["mountPath"] == ACCOUNT:
                self.write_account(source)
            elif "secret" in volume:
                for key, text in self.api.get(f"secrets/{volume['secret']['secretName']}")["data"].items():
                    (source / key).write_bytes(base64.b64decode(text))
            place = shlex.quote(mount["mountPath"])
            source = shlex.quote(str(volume.get("hostPath", {}).get("path", source)))
            what = "-t tmpfs none" if "emptyDir" in volume else f"--bind {source}"
            lines.append(f"mkdir -p {place} && mount {what} {place}")
        return lines

    def write_account(self, folder):
        bound = {"kind": "Pod", "name": self.name, "uid": self.pod["metadata"]["uid"]}
        path = f"serviceaccounts/{self.pod['spec']['serviceAccountName']}/token"
        answer = self.api.create(path, {"spec": {"boundObjectRef": bound}})
        (folder / "token").write_text(answer["status"]["token"])
        (folder / "namespace").write_text(self.api.namespace)
        shutil.copy(self.kubelet.folder / "apiserver.crt", folder / "ca.crt")

    def keep_output(self):
        for line in self.process.stdout:
            self.lines.append((time.time_ns(), line))

    def report(self, phase, more=(), **state):
        container = {"name": self.spec["name"], "image": self.spec["image"], "imageID": "", "restartCount": 0}
        is_ready = phase == "Running"
        status = {"phase": phase, "podIP": self.node["address"], **dict(more)}
        status["containerStatuses"] = [container | {"ready": is_ready, "state": state}]
        kept = self.api.get(f"pods/{self.name}")["status"].get("conditions", [])
        status["conditions"] = [
            *(one for one in kept if one["type"] != "Ready"),
            *status.get("conditions", ()),
            {"type": "Ready", "status": str(is_ready)},
        ]
        self.api.patch(f"pods/{self.name}/status", {"status": status})


class Logs(BaseHTTPRequestHandler):
    """The API server passes `kubectl logs` on as /containerLogs/NAMESPACE/POD/CONTAINER."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        container, query = self.server.containers.get(url.path.split("/")[3]), dict(parse_qsl(url.query))
        if not container or not (container.process or container.has_ended):
            self.send_error(400, "the container is waiting to start")
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.stream(container, query)

    def stream(self, container, query):
        since = datetime.fromisoformat(query.get("sinceTime", "1970-01-01T00:00:00Z")).timestamp() * 1e9
        is_last, done = False, 0
        while not is_last:
            is_last = container.has_ended or query.get("follow") != "true"
            for stamp, line in container.lines[done:]:
                done += 1
                if stamp < since:
                    continue
                if query.get("timestamps") == "true":
                    second = datetime.fromtimestamp(stamp // 10**9, UTC)
                    line = f"{second:%Y-%m-%dT%H:%M:%S}.{stamp % 10**9:09}Z ".encode() + line
                every = int(container.asked("break-logs") or 0)
                if every and done % every == 0 and (container, done) not in self.server.breaks:
                    self.server.breaks.add((container, done))
                    self.send(line[:-2])
                    return
                self.send(line)
            time.sleep(0.02)
        self.send(b"")

    def send(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class Kubelet:
    def __init__(self, folder, address, nodes, image_variables):
        self.folder, self.nodes, self.image_variables = Path(folder), nodes, image_variables
        self.api, self.containers = Api.from_kubeconfig(None, None), {}
        server = ThreadingHTTPServer((address, PORT), Logs)
        server.containers, server.breaks = self.containers, set()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.folder / "apiserver.crt", self.folder / "apiserver.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in nodes:
            status = {
                "capacity": CAPACITY,
                "addresses": [{"type": "InternalIP", "address": address}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
            }
            metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            self.api.create("/api/v1/nodes", {"metadata": metadata, "status": status})
        Watch(self.api, "pods", self.note)

    def note(self, pod):
        if container := self.containers.get(name := pod["metadata"]["name"]):
            container.pod = pod
        elif pod["spec"].get("nodeName"):
            self.containers[name] = Container(self, pod)

    def beat(self):
        while True:
            for name in self.nodes:
                ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
                with contextlib.suppress(ApiError):
                    self.api.patch(f"/api/v1/nodes/{name}/status", {"status": {"conditions": [ready]}})
            time.sleep(HEARTBEAT_SECONDS)


if __name__ == "__main__":
    Kubelet(**json.loads(Path(sys.argv[1]).read_text())).beat()
