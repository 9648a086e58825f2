"""Trains, exports and publishes on two gloo ranks. Each saves what it saw to OUT/rank<n>.pt.

python -m tests.torch.two_ranks OUT
"""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from shardbag import Error
from shardbag.torch import Publisher, export
from shardbag.torch.rows import LocalRows
from tests.torch.zoo import TwoTower, bags, one_each, position_weighted, random_kjt, zch

FUSED = {"compute_kernel": "fused"}
LEARNING = {"fused_params": {"learning_rate": 0.5}}
BIG_ROWS = 200_001
SMALL_HASH_SIZE = 4001
_RANDOM = torch.Generator().manual_seed(0)
_SPANS = [(-(2**63), 2**63 - 1), (0, SMALL_HASH_SIZE)]
ZCH_IDS = torch.cat(
    [
        torch.stack([torch.randint(*span, [40], generator=_RANDOM) for span in _SPANS], 1).ravel(),
        torch.tensor([2**63 - 1, -(2**63), -1, 0, 2000, 2001, 4001, 4002, 4003, 2**62] * 2),
    ]
)
QUIRKY = {"a": "SUM", "b": "MEAN", "c": "MEAN", "d": "SUM"}


def shard(model, layouts, env=None):
    """`layouts` maps a module's path to its sharder and its tables' shardings."""
    plan = {
        path: plans.construct_module_sharding_plan(
            model.get_submodule(path), tables, sharder, 2, 2, "cpu"
        )
        for path, (sharder, tables) in layouts.items()
    }
    sharders = list({type(sharder): sharder for sharder, _ in layouts.values()}.values())
    return DistributedModelParallel(model, env, torch.device("cpu"), ShardingPlan(plan), sharders)


def whole(model):
    """The state dict, gathered by torch itself. Only rank 0 gets the sharded tensors."""
    state = {}
    for key, value in model.state_dict().items():
        if hasattr(value, "local_shards"):
            state[key] = torch.empty(value.size()) if dist.get_rank() == 0 else None
            value.gather(0, state[key])
        else:
            state[key] = value.detach().clone()
    return state


def failure_of(work):
    try:
        work()
    except (Error, MemoryError) as error:
        return f"{type(error).__name__}: {error}"
    return "no failure"


def train_two_towers(out, rank):
    pooled = EmbeddingBagCollectionSharder(**LEARNING)
    query = {
        "user": plans.table_wise(rank=1, **FUSED),
        "item": plans.table_wise(rank=0, **FUSED),
        "small": plans.data_parallel(),
    }
    layouts = {
        "query.ids": (pooled, query),
        "query.clicks": (
            EmbeddingCollectionSharder(**LEARNING),
            {"clicked": plans.row_wise(**FUSED)},
        ),
        "candidate.ids": (pooled, {"item": plans.column_wise(ranks=[1, 0], **FUSED)}),
        "candidate.scored": (pooled, {"tags": plans.row_wise(**FUSED)}),
    }
    model = shard(TwoTower("meta"), layouts)
    optimizer = torch.optim.SGD([each for _, each in model.named_parameters()], 0.5)

    def step(kjt):
        optimizer.zero_grad()
        logits = model(kjt)
        nn.functional.binary_cross_entropy_with_logits(logits, torch.ones_like(logits)).backward()
        optimizer.step()

    seen = {"untrained": whole(model)}
    for number in range(3):
        step(random_kjt(10 * rank + number))
    seen |= {"exported": export(model, out / "towers"), "trained": whole(model)}
    with torch.no_grad():
        seen["logits"] = model(random_kjt(100 + rank))

    with Publisher(model, out / "towers") as publisher:
        step(random_kjt(200 + rank, batch_size=2))
        seen |= {"published": [publisher.publish(), publisher.publish()], "updated": whole(model)}
    return seen


class Summed(nn.Module):
    """Takes a batch and gives a loss, as a train pipeline expects."""

    def __init__(self):
        super().__init__()
        self.ids = bags(("t", 30, 4, ["item"], "SUM"), device="meta")

    def forward(self, batch):
        loss = self.ids(batch.sparse_features).values().sum()
        return loss, loss.detach()


def train_in_a_pipeline(out, rank):
    """The pipeline replaces the collection's forward, and calls its steps itself."""
    layout = {"t": plans.row_wise(**FUSED)}
    model = shard(Summed(), {"ids": (EmbeddingBagCollectionSharder(**LEARNING), layout)})
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    ids = [torch.tensor([10 * rank + number]) for number in range(3)]
    batches = (Batch(torch.zeros(1), one_each(each, "item"), torch.zeros(1)) for each in ids)
    export(model, out / "pipeline")

    collection = model.module.ids
    with Publisher(model, out / "pipeline") as publisher:
        context = collection.create_context()
        features = collection.input_dist(context, one_each(torch.tensor([28 + rank]), "item"))
        pooled = collection.compute_and_output_dist(context, features.wait().wait())
        pooled.values().sum().backward()
        for _ in ids:
            pipeline.progress(batches)
        publisher.publish()

    collection._lookups[0].register_forward_hook(lambda module, ids, rows: 2 * rows)
    hooked = failure_of(lambda: export(model, out / "no"))
    return {"pipelined": whole(model), "hooked": hooked, "patched": "forward" in vars(collection)}


def export_big_table(out, rank):
    """Row i holds i, in TorchRec's DTensors and in torch's."""
    mesh = init_device_mesh("cpu", (2,))
    env = ShardingEnv(2, rank, dist.group.WORLD, output_dtensor=True)
    layouts = {"0": (EmbeddingBagCollectionSharder(), {"big": plans.row_wise(**FUSED)})}
    module = nn.Sequential(bags(("big", BIG_ROWS, 8, ["item"], "SUM"), device="meta"))
    model = shard(module, layouts, env)
    (block,) = model.state_dict()["0.embedding_bags.big.weight"].to_local().local_shards()
    block.detach().copy_(torch.arange(len(block))[:, None] + rank * (BIG_ROWS + 1) // 2)

    sent, answer = [], LocalRows.answer

    def measured(*arguments):
        parts = answer(*arguments)
        sent.append(sum(part.nbytes for part in parts.values()))
        return parts

    with mock.patch.object(LocalRows, "answer", measured):
        export(model, out / "big")

    plain = nn.Embedding(7, 3)
    rows = torch.arange(21.0).view(7, 3)
    plain.weight = nn.Parameter(distribute_tensor(rows, mesh, [Shard(0)]))
    export(plain, out / "dtensor")

    failures = {
        "one rank's options": lambda: export(model, out / "no", dtype=[None, "int2"][rank]),
        "ranks disagree": lambda: export(model, out / "no", dtype=[None, "fp16"][rank]),
        "the writer's disk": lambda: export(model, out / "meeting" / "model"),
        "no directory": lambda: Publisher(model, out / "no"),
    }
    failures = {name: failure_of(work) for name, work in failures.items()}
    with mock.patch.object(
        LocalRows, "answer", side_effect=MemoryError("full") if rank else answer, autospec=True
    ):
        failures["a sender"] = failure_of(lambda: export(model, out / "no"))
    block.detach()[-1] = torch.nan if rank else 0
    failures["a late row"] = failure_of(lambda: export(model, out / "no"))
    return {"sent": sent, "failures": failures}


def export_wrapped_collections(out):
    sharder = FeatureProcessedEmbeddingBagCollectionSharder()
    model = nn.Sequential(position_weighted("p", device="meta"))
    model = shard(model, {"0": (sharder, {"p": plans.table_wise(rank=1, **FUSED)})})
    export(model, out / "positions")
    return {"positions": whole(model)}


def zch_towers():
    """One input_hash_size is TorchRec's default, and many ids are past the other."""
    pooled = bags(("z", 21, 4, ["raw"], "SUM"), ("m", 30, 4, ["many"], "MEAN"), device="meta")
    config = EmbeddingConfig(name="s", num_embeddings=40, embedding_dim=8, feature_names=["seen"])
    sequences = EmbeddingCollection([config], device=torch.device("meta"))
    return nn.ModuleList([zch(pooled), zch(sequences, input_hash_size=SMALL_HASH_SIZE)])


def zch_batch(seed, unseen=False):
    """Ids of both ranks, in every feature. Training reads the first 40, which fill most rows."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, [3 * 40], generator=random)
    picks = torch.randint(len(ZCH_IDS) if unseen else 40, [lengths.sum()], generator=random)
    return KeyedJaggedTensor(["raw", "many", "seen"], ZCH_IDS[picks], lengths=lengths)


def zch_outputs(towers, batch):
    results = (tower(batch)[0] for tower in towers)
    pooled, sequences = (each.wait() if hasattr(each, "wait") else each for each in results)
    return {"raw": pooled["raw"], "many": pooled["many"], "seen": sequences["seen"].values()}


def train_zch(out, rank):
    rows, learning = plans.row_wise(**FUSED), LEARNING["fused_params"]
    pooled = ManagedCollisionEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(learning))
    sequences = ManagedCollisionEmbeddingCollectionSharder(EmbeddingCollectionSharder(learning))
    layouts = {"0": (pooled, {"z": rows, "m": rows}), "1": (sequences, {"s": rows})}
    model = shard(zch_towers(), layouts)
    for step in range(4):
        outputs = zch_outputs(model.module, zch_batch(10 * rank + step))
        sum(each.sin().sum() for each in outputs.values()).backward()
    with warnings.catch_warnings(record=True, action="always") as caught:
        export(model.eval(), out / "zch")
    dcp.save(model.state_dict(), checkpoint_id=out / "zch-checkpoint")
    with torch.no_grad():
        outputs = zch_outputs(model.module, zch_batch(100 + rank, unseen=True))
    warned = [str(each.message) for each in caught if each.category is RuntimeWarning]
    refused = failure_of(lambda: Publisher(model, out / "zch"))
    return {"zch": outputs, "zch warned": warned, "zch publisher": refused}


def train_copies(out, rank):
    """Each rank has the whole table, and reads another row of it."""
    model = nn.parallel.DistributedDataParallel(nn.Embedding(9, 4))
    if rank == 0:
        export(model, out / "copies")
    with Publisher(model, out / "copies") as publisher:
        model(torch.tensor([3 + rank])).sum().backward()
        publisher.publish()


def meet_torchrecs_quirks(out):
    """Where a sharded collection differs from an unsharded one. Every row is all ones."""
    tables = [(key, 9, 4, [key], pooling) for key, pooling in QUIRKY.items()]
    layout = {
        "a": plans.table_wise(rank=0, **FUSED),
        "b": plans.row_wise(**FUSED),
        "c": plans.table_wise(rank=1, **FUSED),
        "d": plans.row_wise(**FUSED),
    }
    model = nn.Sequential(bags(*tables, device="meta"))
    model = shard(model, {"0": (EmbeddingBagCollectionSharder(), layout)})
    for weight in model.state_dict().values():
        for block in weight.local_shards():
            block.tensor.detach().fill_(1)

    def pool(weights):
        ids, lengths = torch.tensor([0, 8] * 4), torch.tensor([2] * 4)
        pooled = model(KeyedJaggedTensor(list(QUIRKY), ids, weights, lengths)).wait()
        return [(key, round(each[0, 0].item(), 3)) for key, each in pooled.to_dict().items()]

    with warnings.catch_warnings(record=True, action="always") as caught:
        export(model, out / "quirks")
    warned = [str(each.message) for each in caught if each.category is RuntimeWarning]
    return {"pooled": pool(None), "weighed": pool(torch.full([8], 3.0)), "warned": warned}


def main(rank, out):
    torch.manual_seed(rank)
    meeting, patience = f"file://{out}/meeting", timedelta(seconds=100)
    dist.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    seen = train_two_towers(out, rank) | export_big_table(out, rank)
    seen |= export_wrapped_collections(out) | meet_torchrecs_quirks(out)
    seen |= train_in_a_pipeline(out, rank) | train_zch(out, rank)
    train_copies(out, rank)
    torch.save(seen, out / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Nothing threaded has run yet, and forking saves two slow imports.
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
