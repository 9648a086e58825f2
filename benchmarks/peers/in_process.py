"""What `single` runs, but in the caller. It is no peer: every caller needs the whole model."""

import numpy as np

from benchmarks.model import Answer, Model
from benchmarks.system import Lookup
from shardbag.loadgen.workload import Arrays


def load(model: Model) -> Lookup:
    # Imported here, so that runs without this system start without TorchRec.
    from benchmarks.peers import collection

    collection.tune_torch()
    answer = collection.load_whole(model)

    async def lookup(request: Arrays) -> Answer:
        return model.as_answer(request, answer(request.values.astype(np.int32), request.lengths))

    return lookup
