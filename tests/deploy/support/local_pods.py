"""Runs the pods of a rendered chart as local processes, each on a loopback address of its own.

A pod's command, arguments and environment are the chart's, but for three things that a cluster
would provide: its mounts become folders, the wildcard address becomes its own, and the name of a
headless Service becomes the addresses of the pods that it selects.
"""

import os
import random
import re
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from tests.deploy.support.tools import of_kind, running
from tests.support.cluster import START_SECONDS, wait_until


class Pod:
    def __init__(self, name, template, ip, folder):
        self.name, self.ip, self.folder = name, ip, folder
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        (self.container,) = self.spec["containers"]
        self.log = folder / f"{name}.log"
        self.process = None

    def address(self, port_name):
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return f"{self.ip}:{ports[port_name]}"

    def probe(self, kind):
        """As the kubelet does: with no credentials, and trusting any certificate."""
        get = self.container[f"{kind}Probe"]["httpGet"]
        url = f"{get['scheme'].lower()}://{self.address(get['port'])}{get['path']}"
        with suppress(httpx.TransportError):
            return httpx.get(url, verify=False, trust_env=False, timeout=60).status_code

    def wait_for(self, kind):
        def passes():
            assert self.process.poll() is None, f"{self.name} exited:\n{self.log.read_text()}"
            return self.probe(kind) == 200

        wait_until(passes, f"{self.name} passes its {kind} probe", START_SECONDS)


class LocalPods:
    """`secrets` maps each Secret's name to its data, and `claims` each claim's to a folder."""

    def __init__(self, documents, folder, secrets=None, claims=None):
        self._secrets, self._claims = secrets or {}, claims or {}
        self._services = of_kind(documents, "Service")
        self._stack = ExitStack()
        subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.pods = {}
        workloads = of_kind(documents, "StatefulSet") | of_kind(documents, "Deployment")
        for owner, workload in workloads.items():
            for ordinal in range(workload["spec"]["replicas"]):
                name, ip = f"{owner}-{ordinal}", f"{subnet}.{len(self.pods) + 1}"
                self.pods[name] = Pod(name, workload["spec"]["template"], ip, folder / name)

    @contextmanager
    def started(self):
        with self._stack:
            for pod in self.pods.values():
                self._start(pod)
            for pod in self.pods.values():
                pod.wait_for("startup")
                pod.wait_for("readiness")
            yield self

    def endpoints(self, service_name, port_name):
        """The address of each pod behind a Service's port."""
        spec = self._services[service_name]["spec"]
        targets = [port["targetPort"] for port in spec["ports"] if port["name"] == port_name]
        chosen = [p for p in self.pods.values() if spec["selector"].items() <= p.labels.items()]
        return {pod.name: pod.address(target) for pod in chosen for target in targets}

    def _start(self, pod):
        pod.folder.mkdir()
        volumes = {volume["name"]: volume for volume in pod.spec["volumes"]}
        mounts = {
            mount["mountPath"]: self._mount(volumes[mount["name"]], pod.folder / mount["name"])
            for mount in pod.container["volumeMounts"]
        }
        variables = self._variables(pod)
        command = [
            self._localized(_expanded(word, variables), pod, mounts)
            for word in pod.container["command"] + pod.container["args"]
        ]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
        image = {"PATH": path, "HOME": str(mounts["/tmp"]), "TMPDIR": str(mounts["/tmp"])}
        process = running(*command, log=pod.log, env=image | variables, cwd=pod.folder)
        pod.process = self._stack.enter_context(process)

    def _mount(self, volume, folder):
        if claim := volume.get("persistentVolumeClaim"):
            return self._claims[claim["claimName"]]
        folder.mkdir()
        if secret := volume.get("secret"):
            data = self._secrets[secret["secretName"]]
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_text(data[item["key"]])
        return folder

    def _variables(self, pod):
        variables = {}
        if pod.spec.get("enableServiceLinks", True):
            for name in self._services:
                variables[f"{name.upper().replace('-', '_')}_PORT"] = "tcp://127.0.0.1:50051"
        for source in pod.container.get("envFrom", ()):
            variables |= self._secrets[source["secretRef"]["name"]]
        return variables | {each["name"]: each["value"] for each in pod.container.get("env", ())}

    def _localized(self, word, pod, mounts):
        flag, value = re.fullmatch(r"(--[a-z-]+=)?(.*)", word).groups("")
        if value == "0.0.0.0":
            return flag + pod.ip
        for name, service in self._services.items():
            for port in service["spec"]["ports"]:
                if value == f"{name}:{port['port']}" and service["spec"]["clusterIP"] == "None":
                    return flag + ",".join(self.endpoints(name, port["name"]).values())
        for mount, folder in mounts.items():
            if Path(value).is_relative_to(mount):
                return flag + str(folder / Path(value).relative_to(mount))
        assert not value.startswith("/"), f"{pod.name} has no volume that holds {value}"
        return word


def _expanded(word, variables):
    """The kubelet's rule: $(NAME) is a variable if there is one, and $$ is $."""

    def replacement(match):
        return variables.get(match[1], match[0]) if match[1] else "$"

    return re.sub(r"\$\$|\$\((\w+)\)", replacement, word)
