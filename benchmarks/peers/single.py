"""The whole model in one process, behind a unary gRPC service."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvloop
from numpy.typing import NDArray

from benchmarks.model import Model
from benchmarks.peers import collection, front


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("model", type=Path)
    flags.add_argument("--port", type=int, required=True)
    flags.add_argument("--device", type=torch.device, help="a GPU, or cpu to rehearse its path")
    arguments = flags.parse_args()
    collection.tune_torch()
    model, device = Model(arguments.model), arguments.device
    answer = collection.load_on_gpu(model, device) if device else collection.load_whole(model)

    # On the event loop: handing each request to a thread would cost more CPU.
    async def pool(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[Any]:
        return answer(values, lengths)

    uvloop.run(front.serve(arguments.port, pool))


if __name__ == "__main__":
    main()
