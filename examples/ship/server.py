"""Scores requests with the exported dense half. It needs neither TorchRec nor the model's code.

gunicorn --preload --workers 2 --pythonpath examples/ship 'server:make_app("DIRECTORY", "ROUTER")'
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import numpy as np
import torch

import shardbag

MAX_BODY_BYTES = 2**20


def make_app(directory: str, router: str) -> WSGIApplication:
    # The workers share the cores, and torch's threads do not survive a fork.
    torch.set_num_threads(1)
    dense_half = torch.export.load(Path(directory, "dense.pt2")).module()
    description = json.loads(Path(directory, "dense.json").read_text("utf-8"))
    client = shardbag.Client(router)  # Each worker connects by itself.

    def score(request: dict[str, Any]) -> list[float]:
        # The dense layers fit this version's rows and their updates, but no retrained ones.
        pooled = client.lookup(request["ids"], base=description["version"])
        inputs = []
        for each in description["inputs"]:
            if each["kind"] == "pooled":
                values = np.hstack([pooled[name] for name in each["outputs"]])
            else:
                values = np.array(request[each["name"]], each["dtype"])
            if values.shape != (len(pooled.values), *each["shape"][1:]):
                raise ValueError(f"{each['name']} needs shape {each['shape']}, not {values.shape}")
            inputs.append(torch.from_numpy(values))
        with torch.inference_mode():
            return dense_half(*inputs).sigmoid().flatten().tolist()

    def answer(environment: WSGIEnvironment) -> tuple[str, dict[str, Any]]:
        body = environment["wsgi.input"].read(MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            return "413 Content Too Large", {"error": f"a body has {MAX_BODY_BYTES} bytes at most"}
        try:
            return "200 OK", {"scores": score(json.loads(body))}
        except (shardbag.InvalidRequest, KeyError, TypeError, ValueError) as error:
            return "400 Bad Request", {"error": f"{type(error).__name__}: {error}"}
        except shardbag.Error as error:
            return "503 Service Unavailable", {"error": str(error)}

    def app(environment: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        status, reply = answer(environment)
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(reply).encode()]

    return app
