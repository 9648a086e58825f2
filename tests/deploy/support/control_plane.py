"""A real Kubernetes control plane on loopback, with no kubelet."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager, suppress

import httpx
import trustme

from tests.deploy.support.tools import running
from tests.support.cluster import free_port, wait_until

# Not the node lifecycle controller, which would taint nodes that send no heartbeat.
_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,disruption,garbagecollector"


@contextmanager
def control_plane(folder):
    """Yields a client of the API server, and the path of a kubeconfig."""
    ca, token, port = trustme.CA(), secrets.token_hex(16), free_port()
    identity = ca.issue_cert("127.0.0.1")
    cert, key, kubeconfig = folder / "tls.crt", folder / "tls.key", folder / "kubeconfig"
    ca.cert_pem.write_to_path(folder / "ca.crt")
    identity.cert_chain_pems[0].write_to_path(cert)
    identity.private_key_pem.write_to_path(key)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = f"https://127.0.0.1:{port}"
    kubeconfig.touch(0o600)
    kubeconfig.write_text(_kubeconfig(server, folder / "ca.crt", token))
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))

    with ExitStack() as stack:

        def start(program, *arguments):
            return stack.enter_context(running(program, *arguments, log=folder / f"{program}.log"))

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        api_server = start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={server}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        api = httpx.Client(
            base_url=server,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "ca.crt"),
            timeout=60,
            trust_env=False,
        )
        stack.callback(api.close)

        def is_ready():
            assert api_server.poll() is None, "the API server exited"
            with suppress(httpx.TransportError):
                return api.get("/readyz").is_success

        wait_until(is_ready, "the API server is ready", 180)
        common = f"--kubeconfig={kubeconfig}", "--secure-port=0", "--leader-elect=false"
        start("kube-controller-manager", *common, f"--controllers={_CONTROLLERS}")
        start("kube-scheduler", *common)
        yield api, kubeconfig


def _kubeconfig(server, ca, token):
    cluster = {"server": server, "certificate-authority": str(ca)}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
    )
