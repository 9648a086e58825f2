"""Saves one model from two gloo ranks, in each layout: `python -m ...save_sharded FOLDER`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from tests.checkpoints.models import POSITIONS, SHAPES, bags, position_weighted, seeded_rows, zch

FUSED = {"compute_kernel": "fused"}
LAYOUTS = {
    "table_wise": {name: plans.table_wise(rank=i % 2, **FUSED) for i, name in enumerate(SHAPES)},
    "row_wise": {name: plans.row_wise(**FUSED) for name in SHAPES},
    "column_wise": {name: plans.column_wise(ranks=[0, 1], **FUSED) for name in SHAPES},
    "mixed": {
        "user": plans.row_wise(**FUSED),
        "item": plans.column_wise(ranks=[1, 0], **FUSED),
        "genre": plans.data_parallel(),
    },
}


def shard(module, layout, sharder, env=None):
    plan = plans.construct_module_sharding_plan(
        module, layout, sharder=sharder, local_size=2, world_size=2, device_type="cpu"
    )
    model = nn.ModuleDict({"sparse": module, "dense": nn.Linear(2, 2)})
    return DistributedModelParallel(
        model, env, torch.device("cpu"), ShardingPlan({"sparse": plan}), [sharder]
    )


def sharded_bags(layout, env=None, seed=0):
    fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1}
    model = shard(bags(), layout, EmbeddingBagCollectionSharder(fused_params=fused), env)
    state = model.state_dict()
    # Sharding starts the rows afresh.
    for name, rows in seeded_rows(seed=seed).items():
        for (top, left), block in local_blocks(state[f"sparse.embedding_bags.{name}.weight"]):
            block.detach().copy_(rows[top:, left:][: block.shape[0], : block.shape[1]])
    return model


def local_blocks(tensor):
    if hasattr(tensor, "to_local"):
        local = tensor.to_local()
        return zip(local.local_offsets(), local.local_shards(), strict=False)
    if hasattr(tensor, "local_shards"):
        return [(each.metadata.shard_offsets, each.tensor) for each in tensor.local_shards()]
    return [((0, 0), tensor)]


def states():
    for name, layout in LAYOUTS.items():
        yield name, sharded_bags(layout).state_dict()
    model = sharded_bags(LAYOUTS["table_wise"])
    optimizer = model.fused_optimizer.state_dict()
    yield "with_optimizer", {"model": model.state_dict(), "optimizer": optimizer, "step": 9}
    yield "other_step", sharded_bags(LAYOUTS["mixed"], seed=1).state_dict()

    env = ShardingEnv(2, dist.get_rank(), dist.group.WORLD, output_dtensor=True)
    layout = LAYOUTS["mixed"] | {"genre": plans.table_wise(rank=1, **FUSED)}
    yield "torchrec_dtensor", sharded_bags(layout, env).state_dict()
    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    places = [(line, [Shard(0)]), (grid, [Shard(0), Shard(1)]), (line, [Replicate()])]
    pairs = zip(seeded_rows().items(), places, strict=True)
    yield "dtensor", {f"embeddings.{n}.weight": distribute_tensor(t, *at) for (n, t), at in pairs}

    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    yield "zch", shard(zch(raw_ids=None), {"user": plans.row_wise()}, sharder).state_dict()
    model = position_weighted()
    layout = {"item": plans.row_wise(**FUSED)}
    state = shard(model, layout, FeatureProcessedEmbeddingBagCollectionSharder()).state_dict()
    state["sparse._feature_processors.position_weights.history"].detach().copy_(POSITIONS)
    yield "position_weighted", state


def save_in_other_ways(state, folder):
    options = {
        "two_files": {"fqn_to_index_mapping": dict(zip(state, [1, 2, 1], strict=True))},
        "consolidated": {"enable_consolidation": True},
    }
    for name, more in options.items():
        path = str(folder / "hf" / name)
        writer = dcp.HuggingFaceStorageWriter(path, save_distributed=True, **more)
        dcp.save(state, storage_writer=writer)


def save_all(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    for name, state in states():
        dcp.save(state, checkpoint_id=folder / "dcp" / name)
        dcp.save(state, checkpoint_id=folder / "no_collectives" / name, use_collectives=False)
        (folder / "per_rank" / name).mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / "per_rank" / name / f"rank{rank}.pt")
        if name in ("table_wise", "row_wise", "mixed", "dtensor"):
            writer = dcp.HuggingFaceStorageWriter(str(folder / "hf" / name), save_distributed=True)
            dcp.save(state, storage_writer=writer)
        if name == "dtensor":
            save_in_other_ways(state, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Nothing threaded has run yet, and forking saves two slow imports.
    torch.multiprocessing.start_processes(save_all, (Path(sys.argv[1]),), 2, start_method="fork")
