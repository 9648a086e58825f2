"""Small checkpoints, as a dict from file names to bytes: real ones, and ones built by hand."""

import io
import json
import math
import pickle
import warnings
import zipfile
from contextlib import suppress
from typing import NamedTuple

import numpy as np

NAME, INDEX = "embedding_bags.t.weight", "model.safetensors.index.json"
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)
KINDS = ["zip", "legacy", "safetensors", "index", "distributed", "npy", "npz", "deflated npz"]
LEFT_OUT = object()


def real_files(folder):
    """One checkpoint of each of KINDS, written by its own library."""
    import torch
    import torch.distributed.checkpoint as dcp
    from safetensors.numpy import save_file

    at = {kind: folder / kind for kind in KINDS}
    for path in at.values():
        path.mkdir()
    rows = torch.from_numpy(ROWS)
    state = {NAME: torch.nn.Parameter(rows), "embeddings.u.weight": rows.T[1:].bfloat16(), "n": 1}
    torch.save(state, at["zip"] / "model.pt")
    torch.save(state, at["legacy"] / "model.pt", _use_new_zipfile_serialization=False)
    save_file({NAME: ROWS}, at["safetensors"] / "model.safetensors", {"emb_l.0.weight": NAME})
    dcp.save(
        {NAME: rows}, storage_writer=dcp.HuggingFaceStorageWriter(str(at["index"])), no_dist=True
    )
    dcp.save({NAME: rows}, checkpoint_id=at["distributed"], no_dist=True)
    np.save(at["npy"] / "t.npy", ROWS)
    np.savez(at["npz"] / "t.npz", ids=list("abcdef"), rows=ROWS)
    np.savez_compressed(at["deflated npz"] / "t.npz", ids=np.arange(6), rows=ROWS)
    return {kind: {p.name: p.read_bytes() for p in path.iterdir()} for kind, path in at.items()}


class Global(NamedTuple):
    name: str


class Call(NamedTuple):
    function: Global
    args: tuple
    state: object = None


class Persistent(NamedTuple):
    key: tuple


def instructions(value):
    """Python's pickler would import what a pickle names, and refuse what makes no sense."""
    if isinstance(value, Global):
        module, _, name = ascii(value.name).strip("'").rpartition(".")
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()
    if isinstance(value, Call):
        built = b"" if value.state is None else instructions(value.state) + pickle.BUILD
        return instructions(value.function) + instructions(value.args) + pickle.REDUCE + built
    if isinstance(value, Persistent):
        return instructions(value.key) + pickle.BINPERSID
    if isinstance(value, Pairs):
        items = [each for pair in value for each in (pair if type(pair) is tuple else [pair])]
        return pickle.MARK + b"".join(map(instructions, items)) + pickle.DICT
    if isinstance(value, dict):
        return instructions(Pairs(value.items()))
    if isinstance(value, tuple | list):
        end = pickle.TUPLE if isinstance(value, tuple) else pickle.LIST
        return pickle.MARK + b"".join(map(instructions, value)) + end
    return value if isinstance(value, bytes) else pickle.dumps(value, 2)[2:-1]


class Pairs(list):
    """A dict whose keys need not be hashable here."""


def pickled(value):
    return b"\x80\x02" + instructions(value) + pickle.STOP


def paths_in(value, path=()):
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from paths_in(item, (*path, key))
    if not path and not value:
        yield ()


def replaced(value, path, new):
    if not path:
        return None if new is LEFT_OUT else new
    items = dict(value if isinstance(value, dict) else enumerate(value))
    items[path[0]] = replaced(items[path[0]], path[1:], new)
    if hasattr(value, "_make"):
        return value._make(items.values())
    if len(path) == 1 and new is LEFT_OUT:
        del items[path[0]]
    return items if isinstance(value, dict) else type(value)(items.values())


def tensor(shape=(6, 4), strides=(4, 1), offset=0, count=24):
    storage = Persistent(("storage", Global("torch.FloatStorage"), "0", "cpu", count, None))
    hooks = Call(Global("collections.OrderedDict"), ())
    arguments = storage, offset, shape, strides, False, hooks
    return Call(Global("torch._utils._rebuild_tensor_v2"), arguments)


def instance(name, **state):
    return Call(Global(f"torch.{name}"), (), state)


def _subclass(name, state):
    arguments = Global("torch._utils._rebuild_wrapper_subclass"), Global(f"torch.{name}"), (), state
    return Call(Global("torch._tensor._rebuild_from_type_v2"), arguments)


_SHARDED = (
    [instance("Shard", tensor=tensor(), metadata=instance("ShardMetadata", shard_offsets=[0, 0]))],
    instance(
        "ShardedTensorMetadata",
        size=(6, 4),
        tensor_properties=Call(Global("torch.TensorProperties"), (), (Global("torch.float32"),)),
    ),
    instance("ProcessGroupState", global_rank=0, global_world_size=1),
)
STATE_DICT = {
    "model": Pairs(
        [(NAME, tensor()), ("embedding_bags.u.weight", _subclass("ShardedTensor", _SHARDED))]
    )
}
INSTRUCTIONS = [
    *(bytes([code]) for code in pickle._Unpickler.dispatch),
    *map(instructions, [NAME, (), {}, [], 6, tensor(), Global("builtins.getattr")]),
    *map(instructions, [Global("collections.OrderedDict"), Global("torch.Size"), tensor().args[0]]),
]


def zipped(records):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def torch_zip(data):
    return {"model.pt": zipped({"model/data.pkl": data, "model/data/0": ROWS.tobytes()})}


def torch_legacy(data):
    start = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    values = ROWS.size.to_bytes(8, "little") + ROWS.tobytes()
    return {"model.pt": b"".join(map(pickled, start)) + data + pickled(["0"]) + values}


def distributed_metadata(content):
    """For a data file that holds only ROWS."""
    chunk = instance("ChunkStorageMetadata", offsets=(0, 0), sizes=(6, 4))
    properties = instance("TensorProperties", dtype=Global("torch.float32"))
    entry = instance("TensorStorageMetadata", properties=properties, size=(6, 4), chunks=[chunk])
    place = {"relative_path": "__0_0.distcp", "offset": 0, "length": len(content)}
    index = instance("MetadataIndex", fqn=NAME, offset=(0, 0))
    return instance(
        "Metadata",
        state_dict_metadata=Pairs([(NAME, entry)]),
        planner_data={NAME: (NAME,)},
        storage_data=Pairs([(index, instance("_StorageInfo", **place, transform_descriptors=[]))]),
    )


SAFETENSORS_HEADER = {NAME: {"dtype": "F32", "shape": [6, 4], "data_offsets": [0, ROWS.nbytes]}}
SHARDING = {NAME: {"saved_offsets": [0, 0]}}


def safetensors(header):
    text = json.dumps(header).encode()
    return {"model.safetensors": len(text).to_bytes(8, "little") + text + ROWS.tobytes()}


def npy(dtype, shape, is_fortran=False, byte=b"\0"):
    """With as many bytes as the header claims, where that is few."""
    size = 0
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if all(isinstance(each, int) for each in shape):
            size = min(math.prod(shape) * np.dtype(dtype).itemsize, 4096)
    header = ascii({"descr": dtype, "fortran_order": is_fortran, "shape": shape}).encode()
    return b"\x93NUMPY\2\0" + len(header).to_bytes(4, "little") + header + byte * max(size, 0)


CONFIG = {
    "is_weighted": False,
    "tables": [
        {"name": "t", "feature_names": ["a", "b"], "num_embeddings": 6, "embedding_dim": 4},
        {"name": "u", "ids": "keyed", "expected_keys": 9, "embedding_dim": 1, "ids_per_bag": 2}
        | {"unknown": "default", "default_row": [0.5], "sharding": "row_wise", "dtype": "int8"},
    ],
}
