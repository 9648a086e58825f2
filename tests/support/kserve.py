"""A root of models for the KServe tests, and callers for each of the protocol's encodings."""

import json
import struct
from typing import NamedTuple

import grpc
import httpx
import numpy as np

import shardbag
from shardbag.model.schema import Table
from shardbag.v1.kserve import inference_pb2 as pb
from tests.support.documented import DOCUMENTED
from tests.support.models import Reference

SERVICE = "inference.GRPCInferenceService"
JSON_LENGTH = "Inference-Header-Content-Length"
MIXED = Reference(
    [
        Table("cut", 101, 5, ("cut", "shared"), "mean", dtype="int8", sharding="row_wise"),
        Table("whole", 300, 8, ("shared", "a.values"), "sum", sharding="table_wise"),
        Table("scored", 50, 4, ("scored",), "sum", True, sharding="row_wise"),
        Table("steps", 40, 3, ("steps",), "none", dtype="fp16", sharding="row_wise"),
    ]
)
WORDS = ["", "7", "商品", "a\0", "<b>"]
_DTYPES = {"INT64": "<i8", "INT32": "<i4", "FP32": "<f4", "FP64": "<f8", "UINT64": "<u8"}
_http = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})
_CONTENTS = {"INT32": "int_contents"}
_HTTP_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


def write_models(root):
    """Word i has the row [i + 1, i + 1]."""
    DOCUMENTED.write(root / "ctr")
    MIXED.write(root / "mixed")
    table = WORDS, np.arange(1.0, len(WORDS) + 1)[:, None].repeat(2, axis=1)
    shardbag.publish(
        root / "words",
        {"word": table, "strict": table, "kept": table},
        pooling={"word": "sum", "strict": "sum", "kept": "none"},
        unknown={"word": "zeros", "strict": "error", "kept": "skip"},
    )
    return f"--root={root}"


def tensor(name, datatype, data, shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


def jagged(features, weights=None, datatype="INT64"):
    inputs = []
    for name, bags in features.items():
        inputs.append(tensor(f"{name}.values", datatype, [id for bag in bags for id in bag]))
        inputs.append(tensor(f"{name}.lengths", "INT32", list(map(len, bags))))
    for name, bags in (weights or {}).items():
        inputs.append(tensor(f"{name}.weights", "FP32", [each for bag in bags for each in bag]))
    return inputs


def raw(tensor):
    if isinstance(tensor["data"], bytes):
        return tensor["data"]
    if tensor["datatype"] == "BYTES":
        return b"".join(struct.pack("<I", len(s)) + s for s in map(str.encode, tensor["data"]))
    return np.array(tensor["data"], _DTYPES[tensor["datatype"]]).tobytes()


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")


class Answer(NamedTuple):
    model: str
    version: str
    id: str
    arrays: dict
    unknown: dict


def call(process, method, request, headers=None):
    """`request` is a message's fields, or its bytes."""
    if not isinstance(request, bytes):
        request = getattr(pb, f"{method}Request")(**request).SerializeToString()
    with grpc.insecure_channel(process.address, [("grpc.max_receive_message_length", -1)]) as link:
        send = link.unary_unary(f"/{SERVICE}/{method}")
        try:
            reply = send(request, timeout=30, metadata=list((headers or {}).items()))
        except grpc.RpcError as error:
            raise Refused(_HTTP_STATUSES.get(error.code(), error.code()), error.details()) from None
    return getattr(pb, f"{method}Response").FromString(reply)


def post(process, path, body, headers=None):
    return _http.post(f"{process.http}/v2/models/{path}/infer", content=body, headers=headers)


def infer(process, wire, model, inputs, outputs=(), version="", headers=None, **fields):
    """`wire` is raw or typed, for gRPC, or json or binary, for HTTP."""
    outputs = [{"name": each} if isinstance(each, str) else each for each in outputs]
    over = _over_grpc if wire in ("raw", "typed") else _over_http
    return over(process, wire, model, version, inputs, headers or {}, fields | {"outputs": outputs})


def _with_typed_parameters(fields):
    kinds = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}
    given = fields.get("parameters", {}).items()
    return fields | {"parameters": {name: {kinds[type(value)]: value} for name, value in given}}


def _over_grpc(process, wire, model, version, inputs, headers, fields):
    request = _with_typed_parameters(fields) | {"model_name": model, "model_version": version}
    request["outputs"] = list(map(_with_typed_parameters, fields["outputs"]))
    request["inputs"] = list(map(_with_typed_parameters, inputs))
    if wire == "raw":
        request["raw_input_contents"] = list(map(raw, inputs))
    for each in request["inputs"]:
        datatype, data = each["datatype"], each.pop("data")
        if wire == "typed":
            items = list(map(str.encode, data)) if datatype == "BYTES" else data
            each["contents"] = {_CONTENTS.get(datatype, f"{datatype.lower()}_contents"): items}
    reply = call(process, "ModelInfer", request, headers)
    arrays = {
        each.name: np.frombuffer(data, _DTYPES[each.datatype]).reshape(each.shape)
        for each, data in zip(reply.outputs, reply.raw_output_contents, strict=True)
    }
    counts = {
        each.name: each.parameters["unknown_keys"].int64_param
        for each in reply.outputs
        if each.parameters
    }
    return Answer(reply.model_name, reply.model_version, reply.id, arrays, counts)


def _over_http(process, wire, model, version, inputs, headers, fields):
    if wire == "json":
        body = json.dumps(fields | {"inputs": inputs}).encode()
    else:
        data, heads = list(map(raw, inputs)), [dict(each, data=None) for each in inputs]
        for head, own in zip(heads, data, strict=True):
            head["parameters"] = head.get("parameters", {}) | {"binary_data_size": len(own)}
        parameters = fields.get("parameters", {}) | {"binary_data_output": True}
        text = json.dumps(fields | {"inputs": heads, "parameters": parameters}).encode()
        body, headers = b"".join([text, *data]), headers | {JSON_LENGTH: str(len(text))}
    response = post(process, f"{model}/versions/{version}" if version else model, body, headers)
    if response.status_code != 200:
        raise Refused(response.status_code, response.json()["error"])
    end = int(response.headers.get(JSON_LENGTH, len(response.content)))
    reply, arrays, counts = json.loads(response.content[:end]), {}, {}
    for each in reply["outputs"]:
        dtype, parameters = _DTYPES[each["datatype"]], each.get("parameters", {})
        if "data" in each:
            array = np.array(each["data"], dtype)
        else:
            start, end = end, end + parameters["binary_data_size"]
            array = np.frombuffer(response.content[start:end], dtype)
        arrays[each["name"]] = array.reshape(each["shape"])
        if "unknown_keys" in parameters:
            counts[each["name"]] = parameters["unknown_keys"]
    assert end == len(response.content)
    return Answer(reply["model_name"], reply["model_version"], reply.get("id", ""), arrays, counts)
