"""Real etcd and kube-apiserver on loopback, as processes of a cluster."""

import contextlib
import json
import signal
import ssl
import subprocess
import urllib.error
import urllib.request

from dynamo_graphtok.local import free_ports

NAMESPACE = "default"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
RECORDS = f"/apis/nvidia.com/v1alpha1/namespaces/{NAMESPACE}/dynamoworkermetadatas"
RBAC = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}"
LABELS = {"nvidia.com/dynamo-discovery-backend": "kubernetes", "nvidia.com/dynamo-discovery-enabled": "true"}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
RECORD_KIND = {
    "metadata": {"name": "dynamoworkermetadatas.nvidia.com"},
    "spec": {
        "group": "nvidia.com",
        "scope": "Namespaced",
        "names": {"plural": "dynamoworkermetadatas", "kind": "DynamoWorkerMetadata"},
        "versions": [
            {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": ANYTHING}}
        ],
    },
}
# What stock Dynamo needs.
RULES = [
    {
        "apiGroups": ["", "discovery.k8s.io"],
        "resources": ["pods", "endpointslices"],
        "verbs": ["list", "watch"],
    },
    {
        "apiGroups": ["nvidia.com"],
        "resources": ["dynamoworkermetadatas"],
        "verbs": ["list", "watch", "create", "patch", "delete"],
    },
]


def certificates(folder):
    """Return the files of an authority, and of a certificate and key that serve both ends on 127.0.0.1."""
    authority, its_key, certificate, key = (
        str(folder / name) for name in ("ca.pem", "ca.key", "a.pem", "a.key")
    )
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    signed = ["-CA", authority, "-CAkey", its_key, "-addext", "subjectAltName=IP:127.0.0.1"]
    for arguments in (
        ["-subj", "/CN=authority", "-keyout", its_key, "-out", authority],
        [
            "-subj",
            "/CN=test",
            "-keyout",
            key,
            "-out",
            certificate,
            *signed,
            "-addext",
            "basicConstraints=CA:FALSE",
        ],
    ):
        subprocess.run([*make, *arguments], check=True, capture_output=True)
    return authority, certificate, key


class Program:
    def __init__(self, cluster, command, is_ready):
        self._cluster, self._command, self._is_ready = cluster, command, is_ready
        self.start()

    def start(self):
        run = f"import os; os.execvp({self._command[0]!r}, {self._command})"
        self._process = self._cluster.start(self._command[0], ["-c", run])
        self._cluster.wait_until(self._is_ready, 300)

    def kill(self):
        self._process.stop(signal.SIGKILL)


class Etcd(Program):
    def __init__(self, cluster, tls=None):
        port, peer_port = free_ports(2)
        self.url, peer = f"{'https' if tls else 'http'}://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
        command = ["etcd", f"--data-dir={cluster.folder}/etcd", f"--initial-cluster=default={peer}"]
        command += [f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"]
        command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self._client = ["etcdctl", f"--endpoints={self.url}"]
        if tls:
            command += ["--client-cert-auth", *map("--{}-file={}".format, ("trusted-ca", "cert", "key"), tls)]
            self._client += map("--{}={}".format, ("cacert", "cert", "key"), tls)
        super().__init__(cluster, command, lambda: self.control("member", "list") is not None)

    def control(self, *arguments):
        """Return what etcdctl prints, or None if it fails."""
        done = subprocess.run([*self._client, *arguments], capture_output=True, text=True)
        return None if done.returncode else done.stdout


class Kubernetes(Program):
    """An API server with no controllers and no kubelet, so the tests themselves make pods ready."""

    def __init__(self, cluster):
        authority, certificate, key = certificates(cluster.folder)
        (port,) = free_ports()
        self._url, self._tls = f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=authority)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        (cluster.folder / "tokens").write_text("admin-token,admin,1,system:masters\npod-token,pod,2\n")
        flags = {
            "etcd-servers": Etcd(cluster).url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "192.0.2.0/24",
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": cluster.folder / "tokens",
            "authorization-mode": "RBAC",
            "disable-admission-plugins": "ServiceAccount",
            "service-account-issuer": self._url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        }
        command = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        super().__init__(cluster, command, lambda: self._has("/readyz"))
        self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", RECORD_KIND)
        cluster.wait_until(lambda: self._has(RECORDS) and self._has(f"/api/v1/namespaces/{NAMESPACE}"))
        named = {"metadata": {"name": "dynamo"}}
        self.call("POST", f"{RBAC}/roles", named | {"rules": RULES})
        binding = {
            "subjects": [{"kind": "User", "name": "pod"}],
            "roleRef": {"kind": "Role", "name": "dynamo"},
        }
        self.call("POST", f"{RBAC}/rolebindings", named | binding)
        self._kubeconfig = cluster.folder / "kubeconfig"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": self._url, "certificate-authority": authority}}],
            "users": [{"name": "u", "user": {"token": "pod-token"}}],
        }
        self._kubeconfig.write_text(json.dumps(config))

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": "Bearer admin-token", "content-type": kind}
        request = urllib.request.Request(
            self._url + path, body and json.dumps(body).encode(), headers, method=method
        )
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        try:
            with opener.open(request, timeout=60) as response:
                return json.load(response) if "json" in response.headers["content-type"] else True
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def _has(self, path):
        with contextlib.suppress(OSError):
            return self.call("GET", path)

    def records(self):
        return {each["metadata"]["name"]: each for each in self.call("GET", RECORDS)["items"]}

    def add_pod(self, name, mode="pod", container="main"):
        """Make a ready pod, and return the variables that the operator would give its container."""
        metadata = {"metadata": {"name": name, "labels": LABELS}}
        pod = self.call(
            "POST", PODS, metadata | {"spec": {"containers": [{"name": container, "image": "none"}]}}
        )
        self.call("POST", SLICES, metadata | {"addressType": "IPv4", "endpoints": []})
        self.set_ready(name, True)
        return {
            "DYN_DISCOVERY_BACKEND": "kubernetes",
            "DYN_KUBE_DISCOVERY_MODE": mode,
            "KUBECONFIG": str(self._kubeconfig),
            "POD_NAME": name,
            "POD_UID": pod["metadata"]["uid"],
            "POD_NAMESPACE": NAMESPACE,
            "CONTAINER_NAME": container,
        }

    def set_ready(self, name, is_ready):
        pod = self.call("GET", f"{PODS}/{name}")
        status = {"name": pod["spec"]["containers"][0]["name"], "ready": is_ready, "image": "none"}
        self.call("PATCH", f"{PODS}/{name}/status", {"status": {"containerStatuses": [status]}})
        target = {"kind": "Pod", "name": name, "uid": pod["metadata"]["uid"]}
        # A slice may not hold a loopback address. Dynamo never reads this one.
        endpoint = {"addresses": ["192.0.2.1"], "conditions": {"ready": is_ready}, "targetRef": target}
        self.call("PATCH", f"{SLICES}/{name}", {"endpoints": [endpoint]})
