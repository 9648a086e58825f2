"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback."""

import base64
import hmac
import http.client
import os
from contextlib import closing, contextmanager, suppress
from email.utils import formatdate

from tests.deploy.support.tools import running
from tests.support.cluster import free_port, wait_until

HOST = "127.0.0.1"
ACCOUNT, KEY = "testaccount", base64.b64encode(b"test-key").decode()


def azure_variables(port):
    """With a key and an endpoint, no client looks anywhere else."""
    return {
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": KEY,
        "AZURE_STORAGE_ENDPOINT": f"http://{HOST}:{port}/{ACCOUNT}",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


@contextmanager
def azurite(folder, monkeypatch):
    """Points this process at a new server with the container `models`, and gives its port."""
    port = free_port()
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    for name, value in azure_variables(port).items():
        monkeypatch.setenv(name, value)
    flags = "--blobHost", HOST, "--blobPort", port, "--inMemoryPersistence", "--silent"
    flags += "--disableTelemetry", "--skipApiVersionCheck"
    env = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with running("azurite-blob", *flags, log=folder / "azurite.log", env=env, cwd=folder) as server:

        def has_container():
            assert server.poll() is None
            with suppress(OSError):
                assert _create_container(port) == 201
                return True

        wait_until(has_container, "Azurite has the container", 120)
        yield port


def _create_container(port):
    """obstore cannot, so this signs the request as Azure's Shared Key scheme asks."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    lines += [f"/{ACCOUNT}/{ACCOUNT}/models", "restype:container"]
    signature = hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), "sha256")
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
    with closing(http.client.HTTPConnection(HOST, port)) as server:
        server.request("PUT", f"/{ACCOUNT}/models?restype=container", headers=headers)
        return server.getresponse().status
