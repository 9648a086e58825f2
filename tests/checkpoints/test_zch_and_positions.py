"""Checkpoints in which the rows alone are not the model."""

import numpy as np
import pytest
import torch
from torch import nn
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import feature_processor
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from shardbag.base.errors import InvalidModel
from shardbag.model.plan import Piece
from shardbag.store.directory import ModelDirectory
from shardbag.store.rows import map_pieces
from tests.checkpoints.models import (
    POSITIONS,
    RAW_IDS,
    bags,
    one_each,
    position_weighted,
    run_import,
    zch,
)
from tests.store.models import read_back

ITEM = {"name": "item", "feature_names": ["item_id", "history"]}
WEIGHTS = tuple(POSITIONS.tolist())


def state(**modules):
    return nn.ModuleDict(modules).state_dict()


def test_zch_ids_reach_the_rows_that_torchrec_gives_them(tmp_path):
    model = zch()
    tables = {"name": "hashed.user"}, {"name": "plain.user"}
    report = run_import(tmp_path, state(hashed=model, plain=bags()), *tables)
    assert [item.table.ids for item in report.tables] == ["zch", "exact"]
    assert not report.skipped_others

    pieces = [Piece("hashed.user", 0, 101, 0)]
    id_map = map_pieces(ModelDirectory(tmp_path / "ctr"), report.manifest, pieces).id_maps
    ids = torch.cat([RAW_IDS, torch.tensor([5, -5, 2**63 - 1, -(2**63)])])
    pooled, slots = model(one_each("user", ids))
    rows = id_map["hashed.user"].rows_of(ids.numpy())
    assert len(set(rows)) > len(RAW_IDS)
    np.testing.assert_array_equal(rows, slots.values())
    np.testing.assert_array_equal(
        read_back(tmp_path / "ctr")["hashed.user"][rows], pooled.values().detach()
    )


def changed(saved, ending, change):
    return {name: change(t) if name.endswith(ending) else t for name, t in saved.items()}


def multi_probe():
    return zch(HashZchManagedCollisionModule(101, torch.device("cpu"), 1), raw_ids=None)


def apart():
    return state(remap=zch()._managed_collision_collection, sparse=bags())


REFUSED_ZCH = {
    "offset": (lambda: state(m=zch(output_global_offset=7, raw_ids=None)), r"range \[7, 108\]"),
    "multi_probe": (lambda: state(m=multi_probe()), "multi-probe ZCH"),
    "apart_from_its_table": (apart, "does not show for which table"),
    "virtual_table": (
        lambda: bags().state_dict() | {"embedding_bags.user.weight_id": torch.arange(101)},
        "is a virtual table",
    ),
    "unsorted": (lambda: changed(state(m=zch()), "raw_ids", lambda t: t.flip(0)), "not sorted"),
    "outside": (lambda: changed(state(m=zch()), "mapping", lambda t: t + 1), "does not fit"),
}


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("form", REFUSED_ZCH)
def test_zch_that_cannot_be_served_exactly_is_refused(tmp_path, form):
    make, message = REFUSED_ZCH[form]
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, make())


@pytest.mark.parametrize(
    ("make", "setting", "message"),
    [
        (zch, {"ids": "modulo"}, "cannot have 'ids: modulo'"),
        (zch, {"sharding": "row_wise"}, "cannot be row_wise"),
        (bags, {"ids": "zch"}, "has no map for it"),
    ],
)
def test_a_config_that_contradicts_the_map_is_refused(tmp_path, make, setting, message):
    with pytest.raises(InvalidModel, match=f"table 'user': .*{message}"):
        run_import(tmp_path, make().state_dict(), {"name": "user"} | setting)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_position_weights_stay_with_their_feature_and_collection(tmp_path, is_weighted):
    saved = state(ranked=position_weighted(), plain=bags())
    ranked = ITEM | {"name": "ranked.item", "is_weighted": is_weighted}
    report = run_import(tmp_path, saved, ranked, ITEM | {"name": "plain.item"})
    tables = ModelDirectory(tmp_path / "ctr").newest().schema.tables
    assert [(t.position_weights, t.is_weighted) for t in tables] == [
        (((), WEIGHTS), False),
        ((), False),
    ]
    assert not report.skipped_others


def test_a_dict_of_position_weighted_modules_beside_optimizer_state(tmp_path):
    modules = {"item_id": PositionWeightedModule(1), "history": PositionWeightedModule(5)}
    modules["history"].position_weight.data.copy_(POSITIONS)
    saved = FeatureProcessedEmbeddingBagCollection(
        bags({"item": (7, 4)}, is_weighted=True), modules
    ).state_dict()
    optimizer = {"state": {name: {"exp_avg": tensor * 0} for name, tensor in saved.items()}}
    [item] = run_import(tmp_path, {"model": saved, "optimizer": optimizer}, ITEM).tables
    assert item.table.position_weights == ((1.0,), WEIGHTS)


@pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated")
def test_a_quantized_model_keeps_its_position_weights(tmp_path):
    sparse = nn.ModuleDict({"ranked": position_weighted()})
    model = quantize_inference_model(nn.ModuleDict({"sparse": sparse}))
    [item] = run_import(tmp_path, model.state_dict(), ITEM).tables
    assert item.source.packed
    assert item.table.position_weights == ((), WEIGHTS)


def test_position_weights_outside_a_collection_stay_with_the_caller(tmp_path):
    saved = state(weigh=feature_processor.PositionWeightedModule({"history": 5}), sparse=bags())
    with pytest.raises(InvalidModel, match=r"'history' .* so callers must apply them"):
        run_import(tmp_path, saved, ITEM)
    [item] = run_import(tmp_path, saved, ITEM | {"is_weighted": True}).tables
    assert (item.table.is_weighted, item.table.position_weights) == (True, ())


@pytest.mark.parametrize(
    ("entry", "extra", "message"),
    [
        ({"name": "item"}, {}, "weights for the feature 'history' .* list it in 'feature_names'"),
        (ITEM | {"pooling": "mean"}, {}, "must use sum pooling"),
        (ITEM, {"_feature_processors.decay": torch.ones(1)}, "not plain position weights"),
        (ITEM, {"_feature_processors.position_weights.history": POSITIONS / 0}, "an infinity"),
        (ITEM, {"itep.item_itp_address_lookup": torch.arange(3)}, "in-training pruning"),
    ],
)
def test_weights_are_never_dropped_or_misapplied(tmp_path, entry, extra, message):
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, position_weighted().state_dict() | extra, entry)
