"""A real S3 server on loopback, and a relay to it that counts and damages what it passes on."""

import json
import os
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

from shardbag.base.errors import InvalidModel
from shardbag.store.backends.retries import polling
from shardbag.store.directory import ModelDirectory
from tests.support.cluster import free_port, wait_until

HOST = "127.0.0.1"
KEY, SECRET = "test-key", "test-secret"


def aws_variables(port):
    """With static credentials and an endpoint, no client looks anywhere else."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


@contextmanager
def seaweedfs(folder, monkeypatch):
    """Points this process at a new server with the bucket `models`, and gives its port."""
    port = free_port()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_variables(port).items():
        monkeypatch.setenv(name, value)
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    # An administrator's first write makes the bucket.
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    options = {
        "dir": folder,
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.ip.bind": HOST,
        "s3.port": port,
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
    }
    options |= {f"{part}.port": free_port() for part in ("master", "volume", "filer")}
    options |= {f"{part}.port.grpc": free_port() for part in ("master", "volume", "filer", "s3")}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    log = folder / "log"
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, cwd=folder) as weed,
    ):

        def takes_writes():
            assert weed.poll() is None, log.read_text()
            with suppress(OSError, InvalidModel), polling(), socket.create_connection((HOST, port)):
                return ModelDirectory("s3://models").files.create("ready", b"yes")

        try:
            wait_until(takes_writes, "SeaweedFS takes writes", 120)
            yield port
        finally:
            weed.kill()


class Relay(socketserver.ThreadingTCPServer):
    """`faults` are met one by one, each a MiB further into the downloads: "cut" or "flip"."""

    daemon_threads = True

    def __init__(self, target_port, faults=()):
        super().__init__((HOST, 0), None)
        self.variables = aws_variables(self.server_address[1])
        self.downloaded = 0
        self.faults = list(faults)
        self._next_fault = 2**20
        self._target = HOST, target_port
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()

    def finish_request(self, client, _address):
        with suppress(OSError), socket.create_connection(self._target) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(2**16)
                if source is server:
                    data = self._pass_on(data)
                if not data:
                    return
                (client if source is server else server).sendall(data)

    def _pass_on(self, data):
        with self._lock:
            self.downloaded += len(data)
            if not self.faults or self.downloaded < self._next_fault or len(data) < 4096:
                return data
            self._next_fault = self.downloaded + 2**20
            return b"" if self.faults.pop(0) == "cut" else data[:-1] + bytes([data[-1] ^ 1])

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
