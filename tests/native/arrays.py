"""Arrays that give the compiled module no slack."""

import numpy as np


def awkward(rng, array):
    """A read-only copy, often unaligned, that ends where its allocation does."""
    skip = rng.integers(2)
    copy = np.empty(skip + array.nbytes, np.uint8)[skip:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def integers(rng, values):
    return awkward(rng, np.asarray(values).astype(rng.choice(["i4", "i8"])))
