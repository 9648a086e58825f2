"""Has every shard with this folder on its PYTHONPATH run the GPU's code, on CPU tensors."""

import sys

if "shard" in sys.orig_argv:
    import torch

    from shardbag_shards.kernels import choose

    choose.choose_gpu = lambda *_: torch.device("cpu")
