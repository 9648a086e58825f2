"""The chart in a namespace of a control plane. It plays the nodes and their kubelets."""

import secrets
import time

from tests.deploy.support.tools import CHART, CLAIM, helm
from tests.support.cluster import wait_until

_MERGE = {"Content-Type": "application/strategic-merge-patch+json"}
_PATHS = {
    "statefulsets": "apis/apps/v1",
    "deployments": "apis/apps/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "networkpolicies": "apis/networking.k8s.io/v1",
}


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def eventually(condition, what):
    # The pause leaves the machine's cores to the control plane.
    return wait_until(lambda: time.sleep(0.1) or condition(), what, 120)


class Release:
    def __init__(self, api, kubeconfig):
        self.api, self.namespace, self._nodes = api, f"test-{secrets.token_hex(4)}", []
        self._flags = f"--kubeconfig={kubeconfig}", f"--namespace={self.namespace}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": self.namespace, "labels": labels}}
        api.post("/api/v1/namespaces", json=namespace).raise_for_status()
        eventually(lambda: self.list("serviceaccounts"), "the namespace has a ServiceAccount")

    def close(self):
        for kind in ("statefulsets", "deployments"):
            self.api.delete(self.path(kind)).raise_for_status()
        for node in self._nodes:
            self.api.delete(f"/api/v1/nodes/{node}").raise_for_status()

    def add_node(self, gpus=0, disk="100Gi", gpu_resource="nvidia.com/gpu"):
        name = f"{self.namespace}-{len(self._nodes)}"
        labels = {"kubernetes.io/hostname": name, "nvidia.com/gpu.present": str(gpus > 0).lower()}
        taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]
        capacity = {"cpu": "64", "memory": "512Gi", "pods": "110", gpu_resource: str(gpus)}
        capacity["ephemeral-storage"] = disk
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints if gpus else []},
            "status": {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.api.post("/api/v1/nodes", json=node).raise_for_status()
        self._nodes.append(name)
        return name

    def upgrade(self, *values, hardware="cpu"):
        if not self.list("persistentvolumeclaims"):
            self._bind_claim()
        file = f"--values={CHART / f'values-{hardware}.yaml'}"
        helm("upgrade", "--install", "ctr", CHART, *self._flags, file, values=(CLAIM, *values))

    def _bind_claim(self):
        """The scheduler places no pod before its claims are bound."""
        name, size = self.namespace, {"storage": "1Gi"}
        spec = {"accessModes": ["ReadOnlyMany"]}
        volume = spec | {"capacity": size, "csi": {"driver": "example.test", "volumeHandle": name}}
        claim = spec | {"resources": {"requests": size}, "volumeName": name}
        bound = {"name": "models", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        for path, body in (
            ("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume}),
            (self.path("persistentvolumeclaims"), {"metadata": bound, "spec": claim}),
        ):
            self.api.post(path, json=body).raise_for_status()

    def path(self, kind):
        return f"/{_PATHS.get(kind, 'api/v1')}/namespaces/{self.namespace}/{kind}"

    def list(self, kind):
        items = self.api.get(self.path(kind)).raise_for_status().json()["items"]
        return {item["metadata"]["name"]: item for item in items}

    def pods(self, component):
        return {
            name: pod
            for name, pod in self.list("pods").items()
            if pod["metadata"]["labels"]["app.kubernetes.io/component"] == component
        }

    def set_ready(self, name, ready=True):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]}
        self.api.patch(
            f"{self.path('pods')}/{name}/status", json={"status": status}, headers=_MERGE
        )

    def step(self, check=lambda pods: None):
        """Start or finish one pod. Nothing else makes one ready, so `check` misses no gap."""
        pods = self.list("pods")
        check(pods)
        for name, pod in pods.items():
            if "deletionTimestamp" in pod["metadata"]:
                self.api.delete(f"{self.path('pods')}/{name}?gracePeriodSeconds=0")
                return
            if "nodeName" in pod["spec"] and not is_ready(pod):
                self.set_ready(name)
                return

    def settle(self, check=lambda pods: None):
        def is_settled():
            self.step(check)
            workloads = [*self.list("statefulsets").values(), *self.list("deployments").values()]
            wanted = sum(each["spec"]["replicas"] for each in workloads)
            ready = [is_ready(pod) for pod in self.list("pods").values()]
            return all(map(_is_rolled_out, workloads)) and ready == [True] * wanted

        eventually(is_settled, "every pod is up to date and ready")

    def evict(self, name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return self.api.post(f"{self.path('pods')}/{name}/eviction", json=body)


def _is_rolled_out(workload):
    status = workload["status"]
    counts = {status.get(name) for name in ("replicas", "updatedReplicas", "readyReplicas")}
    is_seen = status.get("observedGeneration") == workload["metadata"]["generation"]
    return is_seen and counts == {workload["spec"]["replicas"]}
