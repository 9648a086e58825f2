"""The whole model in one process, behind a unary gRPC service."""

from typing import Any

import numpy as np
import uvloop
from numpy.typing import NDArray

from benchmarks.model import Model
from benchmarks.peers import collection, front


def main() -> None:
    arguments = front.arguments()
    collection.tune_torch()
    answer = collection.load_whole(Model(arguments.model))

    # On the event loop: handing each request to a thread would cost more CPU.
    async def pool(values: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[Any]:
        return answer(values, lengths)

    uvloop.run(front.serve(arguments.port, pool))


if __name__ == "__main__":
    main()
