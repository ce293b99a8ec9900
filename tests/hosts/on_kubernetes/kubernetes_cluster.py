"""A real etcd, API server, scheduler and controller manager on the login host, and kubelet.py for the nodes.

Every client runs on a test host, from which nothing else can be reached, and is given this cluster's
kubeconfig. `shoal submit` runs as a user who administers one namespace, and nothing else.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from frameworks import programs
from slurm_cluster import Command, until
from testbed import Testbed, need

VERSION = "1.34.3"
NAMESPACE = "lab"
HERE = Path(__file__).parent
USERS = {"root": "system:masters", "ada": "admins", "eve": "editors"}
CONTROLLERS = "job,garbagecollector,serviceaccount,nodelifecycle,podgc,resourcequota,clusterrole-aggregation"


class KubernetesCluster(contextlib.ExitStack):
    def __enter__(self):
        need("openssl", "setpriv", "nft")
        self._programs = programs(
            "kubernetes", f"kubernetes-server={VERSION}", f"kubernetes-client={VERSION}", "etcd"
        )
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="kubernetes-")))
            hosts = self.enter_context(Testbed(3))
            self.login, self.nodes = hosts.login, {node.name: node for node in hosts.nodes}
            self._commands = []
            self._configure()
            self._start()
            undo.pop_all()
        return self

    def variables(self, user):
        path = os.pathsep.join([str(self._programs), os.environ["PATH"]])
        return {"KUBECONFIG": str(self.folder / f"{user}.config"), "HOME": str(self.folder), "PATH": path}

    def kubectl(self, *arguments, check=True, **options):
        command = [*self.login.prefix, "kubectl", *map(str, arguments)]
        done = subprocess.run(command, env=self.variables("root"), capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def get(self, kinds, *arguments):
        return json.loads(self.kubectl("get", kinds, *arguments, "--output=json"))["items"]

    def pod(self, index):
        """The name of the one that runs with this index, once there is one."""
        chosen = f"--selector=batch.kubernetes.io/job-completion-index={index}"
        [pod] = until(lambda: self.get("pods", chosen, "--field-selector=status.phase=Running"))
        return pod["metadata"]["name"]

    def left(self):
        """All that jobs have made."""
        kinds = "jobs,pods,secrets,serviceaccounts,roles,rolebindings"
        return self.kubectl("get", kinds, "--selector=app.kubernetes.io/managed-by", "--output=name").split()

    def processes(self):
        return [process for node in self.nodes.values() for process in node.processes()]

    def submit(self, *arguments, user="ada"):
        words = [sys.executable, "-m", "shoal", "submit", "--engine=kubernetes", *arguments]
        self._commands.append(Command([*self.login.prefix, *words], self.folder, self.variables(user)))
        return self._commands[-1]

    def clear(self):
        while self._commands:
            self._commands.pop().close()
        self.kubectl("delete", "jobs,resourcequotas", "--all")
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        for node in self.nodes.values():
            node.mend()
        deadline = time.monotonic() + 30
        while left := self.left() + self.processes():
            assert time.monotonic() < deadline, (left, self._log())
            time.sleep(0.1)

    def restart_api_server(self):
        self._api_server.kill()
        self._api_server.wait()
        self._start_api_server()

    def _configure(self):
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "accounts.key"], check=True)
        tokens = {user: os.urandom(16).hex() for user in USERS}
        lines = [f"{tokens[user]},{user},{user},{group}\n" for user, group in USERS.items()]
        (self.folder / "tokens.csv").write_text("".join(lines))
        server = {"server": f"https://{self.login.address}:6443", "certificate-authority": "apiserver.crt"}
        for user in USERS:
            context = {"cluster": "test", "user": user, "namespace": NAMESPACE}
            config = {
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": user, "user": {"token": tokens[user]}}],
                "contexts": [
                    {"name": "test", "context": context},
                    {"name": "elsewhere", "context": context | {"namespace": "default"}},
                ],
                "current-context": "test",
            }
            (self.folder / f"{user}.config").write_text(json.dumps(config))
        image = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
            "HOME": str(self.folder),
            "HF_HUB_OFFLINE": "1",
        }
        nodes = {name: {"prefix": node.prefix, "address": node.address} for name, node in self.nodes.items()}
        kubelet = {"folder": str(self.folder), "address": self.login.address, "nodes": nodes}
        (self.folder / "kubelet.json").write_text(json.dumps(kubelet | {"image_variables": image}))

    def _start(self):
        self._daemon("etcd", "--data-dir=etcd", "--listen-client-urls=http://127.0.0.1:2379", *_ETCD)
        self._start_api_server()
        common = f"--kubeconfig={self.folder}/root.config", "--leader-elect=false", "--secure-port=0"
        self._daemon("kube-controller-manager", *common, f"--controllers={CONTROLLERS}")
        self._daemon("kube-scheduler", *common)
        self.kubectl("create", "namespace", NAMESPACE)
        for role, user in ("admin", "ada"), ("edit", "eve"):
            self.kubectl("create", "rolebinding", user, f"--clusterrole={role}", f"--user={user}")
        self._daemon(sys.executable, HERE / "kubelet.py", "kubelet.json", PYTHONPATH=str(HERE.parents[1]))
        until(lambda: sum("taints" not in node["spec"] for node in self.get("nodes")) == len(self.nodes))
        until(lambda: self.kubectl("auth", "can-i", "create", "jobs", "--as=ada", check=False) == "yes")

    def _start_api_server(self):
        self._api_server = self._daemon(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=.",
            f"--advertise-address={self.login.address}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        until(lambda: self._api_server.poll() or self.kubectl("get", "--raw=/readyz", check=False) == "ok")
        assert self._api_server.poll() is None, self._log()

    def _log(self):
        return (self.folder / "daemons.log").read_text()[-4000:]

    def _daemon(self, *words, **variables):
        with (self.folder / "daemons.log").open("ab") as log:
            daemon = subprocess.Popen(
                [*self.login.prefix, "setpriv", "--pdeathsig=KILL", *words],
                cwd=self.folder,
                env=self.variables("root") | variables,
                stdout=log,
                stderr=log,
            )
        self.callback(daemon.wait)
        self.callback(daemon.kill)
        return daemon


_ETCD = (
    "--advertise-client-urls=http://127.0.0.1:2379",
    "--listen-peer-urls=http://127.0.0.1:2380",
    "--initial-advertise-peer-urls=http://127.0.0.1:2380",
    "--initial-cluster=default=http://127.0.0.1:2380",
)
