"""A real Prometheus on loopback."""

from contextlib import contextmanager, suppress

import httpx
import yaml

from tests.deploy.support.tools import running
from tests.support.cluster import free_port, wait_until


class Prometheus:
    def __init__(self, client):
        self._client = client

    def get(self, path, **parameters):
        response = self._client.get(f"/api/v1/{path}", params=parameters)
        assert response.is_success, f"{parameters}: {response.text}"
        return response.json()["data"]

    def query(self, expression):
        """The labels and value of each series."""
        result = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]


@contextmanager
def prometheus(folder, scrape_config, rules, more_scrape_configs=()):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [scrape_config, *more_scrape_configs],
    }
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
    ]
    with (
        running("prometheus", *flags, log=folder / "prometheus.log") as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):

        def is_ready():
            assert process.poll() is None, "Prometheus exited"
            with suppress(httpx.TransportError):
                return client.get("/-/ready").is_success

        wait_until(is_ready, "Prometheus is ready", 120)
        yield Prometheus(client)
