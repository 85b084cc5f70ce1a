"""A Kubernetes control plane of the tests' own, in a network namespace. It has no kubelet, so no pod runs."""

import json
import subprocess

from cluster import Namespaces
from launching import environment_for, wait_for

PORT = 6443
_TOKEN = "administrator"
_CONTROLLERS = "job,nodelifecycle,taint-eviction-controller,podgc,serviceaccount,endpointslice"


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.certificate = folder / "apiserver.crt"  # the server makes it
        self._network = Namespaces(folder)
        self._processes = []
        (folder / "tokens.csv").write_text(f"{_TOKEN},admin,1,system:masters\n")
        server = {"server": f"https://127.0.0.1:{PORT}", "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))

    def boot(self):
        subprocess.run(["openssl", "genrsa", "-out", "accounts.key"], cwd=self.folder, check=True, capture_output=True)
        self.start("etcd", "--unsafe-no-fsync")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={self._network.address}",
            f"--secure-port={PORT}",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        wait_for(lambda: self._kubectl("get", "--raw=/readyz").returncode == 0)
        flags = ["--kubeconfig=config", "--leader-elect=false", "--secure-port=0", f"--controllers={_CONTROLLERS}"]
        self.start("kube-controller-manager", *flags, "--node-monitor-period=1h")  # a test says which node is dead
        wait_for(lambda: self.get("serviceaccounts"))

    def start(self, *command, **variables):
        with (self.folder / f"{len(self._processes)}.log").open("wb") as log:
            self._processes.append(subprocess.Popen(**self._inside(command, **variables), stdout=log, stderr=log))

    def kubectl(self, *words, given=None):
        done = self._kubectl(*words, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kind, *words):
        return json.loads(self.kubectl("get", kind, "--output=json", *words))["items"]

    def create(self, *manifests, flags=()):
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("create", "--filename=-", *flags, given=json.dumps(listed))

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
        self._network.close()

    def _kubectl(self, *words, given=None):
        return subprocess.run(**self._inside(["kubectl", *words]), input=given, capture_output=True, text=True)

    def _inside(self, command, **variables):
        own = {"KUBECONFIG": str(self.folder / "config"), "HOME": str(self.folder)}
        return {
            "args": [*self._network.command_prefix("first"), *command],
            "cwd": self.folder,
            "env": environment_for(self.folder, **own, **variables),
        }
