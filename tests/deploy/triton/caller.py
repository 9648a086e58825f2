"""Run by the Python that has tritonclient. Takes calls as JSON, and prints what each gave."""

import json
import sys
from importlib import import_module

import numpy as np
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

protocol, address, is_binary, calls = json.load(sys.stdin)
triton = import_module(f"tritonclient.{protocol}")
client = triton.InferenceServerClient(address)
encoding = {"binary_data": is_binary} if protocol == "http" else {}


def infer(model_name, inputs, outputs=None, class_count=0, **options):
    tensors = []
    for each in inputs:
        array = np.array(each["data"], triton_to_np_dtype(each["datatype"])).reshape(each["shape"])
        tensors.append(triton.InferInput(each["name"], each["shape"], each["datatype"]))
        tensors[-1].set_data_from_numpy(array, **encoding)
    if outputs is not None:
        options["outputs"] = [
            triton.InferRequestedOutput(name, class_count=class_count, **encoding)
            for name in outputs
        ]
    result = client.infer(model_name, tensors, **options)
    response = result.get_response(**({"as_json": True} if protocol == "grpc" else {}))
    names = [output["name"] for output in response["outputs"]]
    return {
        "version": response["model_version"],
        "id": response.get("id"),
        "outputs": {name: result.as_numpy(name).tolist() for name in names},
    }


def answer(method, arguments):
    if protocol == "grpc" and method.startswith("get_"):
        arguments["as_json"] = True
    try:
        return (infer if method == "infer" else getattr(client, method))(**arguments)
    except InferenceServerException as error:
        return str(error)


print(json.dumps([answer(*call) for call in calls]))
