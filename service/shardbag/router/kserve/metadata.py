"""What the router says of itself and its models. Each dict is both JSON and a message's fields."""

from collections.abc import Iterable
from typing import Any

import shardbag
from shardbag.base.errors import Unavailable
from shardbag.model.schema import Schema
from shardbag.request.request import Options
from shardbag.router.kserve.outputs import tensor_names
from shardbag.router.router import Router

_PLATFORM = "shardbag"
_ANY = -1
_Tensors = dict[str, tuple[str, list[int]]]
"""Datatypes and shapes, by name."""


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "shardbag", "version": shardbag.__version__, "extensions": extensions}


def is_ready(router: Router) -> bool:
    return router.server.is_ready.is_set() and not router.server.is_stopping


async def check_model_ready(router: Router, options: Options) -> str:
    """The model's name, if every lookup of it can be answered."""
    await router.cluster.poll_for(options)
    served = router.cluster.catalog.model_for(options.model)
    version = served.version_for(options)
    if lost := version.lost_slots():
        raise Unavailable("; ".join(served.describe_loss(version, slot) for slot in lost))
    return version.model.name


async def model_metadata(router: Router, options: Options) -> dict[str, Any]:
    model = await router.model(options)
    numbers = {model.version}
    if options.version is None:
        held = router.cluster.catalog.model_for(options.model).versions.values()
        numbers |= {v.model.version for v in held if v.is_complete and v.model.id == model.id}

    def described(tensors: _Tensors) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": datatype, "shape": shape}
            for name, (datatype, shape) in tensors.items()
        ]

    return {
        "name": model.name,
        "versions": list(map(str, sorted(numbers))),
        "platform": _PLATFORM,
        "inputs": described(_inputs(model.schema)),
        "outputs": described(_outputs(model.schema)),
    }


async def model_config(router: Router, options: Options) -> dict[str, Any]:
    """The same in Triton's form, which alone can say that an input is optional."""
    model = await router.model(options)

    def described(tensors: _Tensors) -> Iterable[dict[str, Any]]:
        for name, (datatype, dims) in tensors.items():
            data_type = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
            yield {"name": name, "data_type": data_type, "dims": dims}

    return {
        "name": model.name,
        "platform": _PLATFORM,
        "max_batch_size": 0,
        "input": [each | {"optional": True} for each in described(_inputs(model.schema))],
        "output": list(described(_outputs(model.schema))),
    }


def _inputs(schema: Schema) -> _Tensors:
    tensors: _Tensors = {}
    for feature, tables in schema.tables_of.items():
        id_type = "BYTES" if all(table.has_string_keys for table in tables) else "INT64"
        tensors[f"{feature}.values"] = id_type, [_ANY]
        tensors[f"{feature}.lengths"] = "INT32", [_ANY]
        if schema.takes_weights(feature):
            tensors[f"{feature}.weights"] = "FP32", [_ANY]
        tensors[feature] = id_type, [_ANY, _ANY]
    return tensors


def _outputs(schema: Schema) -> _Tensors:
    tensors: _Tensors = {}
    for output in schema.outputs:
        rows, *lengths = tensor_names(output)
        tensors[rows] = "FP32", [_ANY, output.table.embedding_dim]
        tensors |= dict.fromkeys(lengths, ("INT32", [_ANY]))
    return tensors
