"""The same service as `single`, splitting each request over two torch.distributed.rpc workers."""

import asyncio
import gc
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvloop
from numpy.typing import NDArray
from torch.distributed import rpc
from torchrec import KeyedJaggedTensor

from benchmarks.model import Model
from benchmarks.peers import collection, front

WORKERS = ("worker1", "worker2")

# What a worker holds. RPC calls a function by name, so its state has to be the module's.
_keys: list[str]
_forward: collection.Forward


def pool_on_worker(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return _forward(KeyedJaggedTensor(_keys, values, lengths=lengths))


def _join(name: str, rendezvous: str) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # TCP, as between machines. Left alone, TensorPipe would use shared memory here.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{rendezvous}", _transports=["uv"], _channels=["basic"]
    )
    names = ("front", *WORKERS)
    rpc.init_rpc(name, rank=names.index(name), world_size=len(names), rpc_backend_options=options)


def _work(name: str, rendezvous: str, path: Path, share: slice) -> None:
    global _keys, _forward
    collection.tune_torch()
    model = Model(path)
    _keys = list(model.keys[share])
    _forward = collection.load(model, model.schema.tables[share])
    gc.freeze()
    _join(name, rendezvous)
    rpc.shutdown()  # Serves until the front leaves.


def _balanced_cut(model: Model) -> int:
    """Adjacent keys need no permute. Sending a bag's sum costs about as much as reading 8 rows."""
    work = np.cumsum([table.ids_per_bag + 8 for table in model.schema.tables])
    return int(np.abs(work[:-1] - work[-1] / 2).argmin()) + 1


def main() -> None:
    arguments = front.arguments()
    collection.tune_torch()
    model = Model(arguments.model)
    keys, cut = list(model.keys), _balanced_cut(model)
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"{folder}/rendezvous"
        for name, share in zip(WORKERS, (slice(cut), slice(cut, None)), strict=True):
            job = (name, rendezvous, arguments.model, share)
            multiprocessing.get_context("spawn").Process(target=_work, args=job).start()
        _join("front", rendezvous)

    async def pool(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.float32]:
        features = KeyedJaggedTensor(
            keys, torch.from_numpy(values), lengths=torch.from_numpy(lengths)
        )
        calls: list[Any] = [
            rpc.rpc_async(worker, pool_on_worker, (part.values(), part.lengths()))
            for worker, part in zip(WORKERS, features.split([cut, len(keys) - cut]), strict=True)
        ]
        # One wake-up for both replies, and no thread that blocks for them.
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        torch.futures.collect_all(calls).add_done_callback(
            lambda _: loop.call_soon_threadsafe(done.set)
        )
        await done.wait()
        return torch.cat([call.value() for call in calls], dim=1).numpy()

    uvloop.run(front.serve(arguments.port, pool))


if __name__ == "__main__":
    main()
