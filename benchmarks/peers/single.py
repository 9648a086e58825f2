"""The whole model in one process: TorchRec's int8 collection behind a unary gRPC service."""

import numpy as np
import torch
import uvloop
from numpy.typing import NDArray
from torchrec import KeyedJaggedTensor

from benchmarks.model import Model
from benchmarks.peers import collection, front


def main() -> None:
    arguments = front.arguments()
    collection.tune_torch()
    model = Model(arguments.model)
    tables = model.schema.tables
    if tables[0].pooling == "none":
        forward = collection.load_sequence(model, *tables)
    else:
        forward = collection.load(model, tables)
    keys = list(model.keys)

    # On the event loop: handing each request to a thread would cost more CPU.
    async def pool(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.float32]:
        features = KeyedJaggedTensor(
            keys, torch.from_numpy(values), lengths=torch.from_numpy(lengths)
        )
        return forward(features).numpy()

    uvloop.run(front.serve(arguments.port, pool))


if __name__ == "__main__":
    main()
