"""Runs the programs that `tests/deploy/run` installs."""

import json
import subprocess
from contextlib import contextmanager

import yaml

from tests.support.cluster import ROOT

CHART = ROOT / "deploy" / "chart"
IMAGES = {"router": {"image": "example.test/router:1"}, "shards": {"image": "example.test/shard:1"}}
CLAIM = {"model": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "path": "ctr"}}


class Failed(Exception):
    pass


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout


@contextmanager
def running(*command, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(f"{log.name}:\n{log.read_text()[-3000:]}")  # pytest shows it after a failure


def merged(*layers):
    """As Helm merges values files."""
    result = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def helm(*arguments, values):
    return call("helm", *arguments, "--values=-", input=json.dumps(merged(IMAGES, *values)))


def render(*values, release="ctr", flags=()):
    text = helm("template", release, CHART, "--namespace=serving", *flags, values=values)
    return [document for document in yaml.safe_load_all(text) if document]


def of_kind(documents, kind):
    return {each["metadata"]["name"]: each for each in documents if each["kind"] == kind}
