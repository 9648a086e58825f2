"""The whole model behind Triton Inference Server, with dynamic batching.

PyTriton needs an older NumPy and protobuf than we use, so `make bench-triton` gives it an
environment of its own.
"""

import asyncio
import contextlib
import gc
import os
import sys
import sysconfig
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks import processes
from benchmarks.model import Model
from benchmarks.peers import front
from benchmarks.processes import HOST, ROOT, START_TIMEOUT, BenchmarkError, Server
from benchmarks.system import TIMEOUT, Lookup
from shardbag.loadgen.workload import Arrays
from shardbag.request.batch import JaggedBatch
from shardbag.request.combine import combine
from shardbag.request.request import Options, Request

_VENV = ROOT / ".venv" / "triton"
_NAME = "embeddings"
_MAX_REQUESTS_PER_BATCH = 64
_STOP_SECONDS = 10


@contextlib.contextmanager
def launch(model: Model) -> Iterator[Server]:
    if not (_VENV / ".installed").exists():
        raise BenchmarkError("the triton peer is not installed; run `make bench-triton`")
    python, library = _VENV / "bin" / "python", sysconfig.get_config_var("LIBDIR")
    with processes.launch(
        __name__, model.path, python=python, environment={"LD_LIBRARY_PATH": library}
    ) as server:
        try:
            yield server
        finally:
            _stop(server)


def _stop(server: Server) -> None:
    """Politely first: killed, it would leave its shared memory behind."""
    if server.process.poll() is None:
        family = [psutil.Process(server.process.pid), *server.workers()]
        server.process.terminate()
        for process in psutil.wait_procs(family, _STOP_SECONDS)[1]:
            process.kill()


@contextlib.asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Lookup]:
    """Through the generated stub, so that it has the channel options of the other peers."""
    sys.path += map(str, _VENV.glob("lib/python*/site-packages"))
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    async with front.channel_to(server) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # The port opens before the model has been loaded.
        async with asyncio.timeout(START_TIMEOUT):
            while True:
                server.check_running()
                with contextlib.suppress(grpc.RpcError):
                    if (await stub.ModelReady(service_pb2.ModelReadyRequest(name=_NAME))).ready:
                        break
                await asyncio.sleep(0.2)

        async def lookup(request: Arrays) -> NDArray[np.float32]:
            message = service_pb2.ModelInferRequest(model_name=_NAME)
            for name, array in (("values", request.values), ("lengths", request.lengths)):
                message.inputs.add(name=name, datatype="INT32", shape=[1, len(array)])
                message.raw_input_contents.append(array.astype(np.int32, copy=False).tobytes())
            reply = await stub.ModelInfer(message, timeout=TIMEOUT)
            batch_size = len(request.lengths) // len(request.keys)
            return np.frombuffer(reply.raw_output_contents[0], np.float32).reshape(batch_size, -1)

        yield lookup


def main() -> None:
    import torch
    from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig
    from torchrec import KeyedJaggedTensor

    from benchmarks.peers import collection

    arguments = front.arguments()
    collection.tune_torch()
    model = Model(arguments.model)
    forward, keys = collection.load(model, model.schema.tables), list(model.keys)

    def infer(calls: list[Any]) -> list[dict[str, NDArray[np.float32]]]:
        # Joined with our own NumPy code, as KeyedJaggedTensor.concat loops over keys and requests.
        batches = [JaggedBatch(keys, call["values"][0], call["lengths"][0]) for call in calls]
        requests = [Request([batch], batch.batch_size, Options()) for batch in batches]
        [whole] = batches if len(batches) == 1 else combine(requests).parts
        values, lengths = torch.from_numpy(whole.values), torch.from_numpy(whole.lengths)
        pooled = forward(KeyedJaggedTensor(keys, values, lengths=lengths)).numpy()
        ends = np.cumsum([batch.batch_size for batch in batches])
        return [{"pooled": rows.reshape(1, -1)} for rows in np.split(pooled, ends[:-1])]

    config = TritonConfig(
        grpc_address=HOST,
        grpc_port=arguments.port,
        http_address=HOST,
        http_port=processes.free_port(),
        metrics_address=HOST,
        allow_metrics=False,
    )
    os.environ["no_proxy"] = HOST
    with (
        tempfile.TemporaryDirectory() as folder,
        Triton(config=config, workspace=Path(folder, "triton")) as triton,
    ):
        triton.bind(
            _NAME,
            infer,
            inputs=[
                Tensor(name=name, dtype=np.int32, shape=(-1,)) for name in ("values", "lengths")
            ],
            outputs=[Tensor(name="pooled", dtype=np.float32, shape=(-1,))],
            config=ModelConfig(max_batch_size=_MAX_REQUESTS_PER_BATCH, batcher=DynamicBatcher()),
        )
        gc.freeze()
        triton.serve()


if __name__ == "__main__":
    main()
