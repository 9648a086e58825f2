"""What `export` writes, and what it refuses."""

import numpy as np
import pytest
import torch
from torch import nn
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

from shardbag import Error
from shardbag.store.directory import ModelDirectory
from shardbag.torch import export
from tests.torch.zoo import TwoTower, bags, stored_rows, zch

TABLE = ("t", 10, 4, ["f"], "SUM")


def tables_in(path):
    return ModelDirectory(path).newest().schema.by_name


def test_takes_names_features_pooling_and_rows_from_the_modules(tmp_path):
    torch.manual_seed(0)
    model = TwoTower()
    assert export(model, tmp_path) == 1

    facts = {n: (t.feature_names, t.pooling, t.is_weighted) for n, t in tables_in(tmp_path).items()}
    assert facts == {
        "user": (("user",), "sum", False),
        "query.ids.item": (("history", "item"), "mean", False),
        "small": (("item",), "sum", False),
        "clicked": (("clicks",), "none", False),
        "tags": (("tags",), "sum", True),
        "candidate.ids.item": (("item",), "sum", False),
    }
    rows = stored_rows(tmp_path)
    for tower in ("query", "candidate"):
        weight = model.state_dict()[f"{tower}.ids.embedding_bags.item.weight"]
        np.testing.assert_array_equal(rows[f"{tower}.ids.item"], weight)


def test_wrappers_and_a_second_use_change_no_name(tmp_path):
    model = TwoTower()
    export(model, tmp_path)
    plain = tables_in(tmp_path)
    model.again = model.query.ids
    model.candidate = nn.DataParallel(model.candidate)
    assert export(torch.compile(model, backend="eager"), tmp_path) == 2
    assert tables_in(tmp_path) == plain


def test_rows_keep_their_precision_unless_asked(tmp_path):
    torch.manual_seed(0)
    dtypes = {"half_": torch.float16, "brain": torch.bfloat16, "single": torch.float32}
    # Long enough to be read in several chunks.
    model = nn.ModuleDict({k: nn.Embedding(9000, 64, dtype=dtype) for k, dtype in dtypes.items()})
    export(model, tmp_path, dtype={"single": "int8"})

    assert [table.dtype for table in tables_in(tmp_path).values()] == ["fp16", "fp32", "int8"]
    for name, rows in stored_rows(tmp_path).items():
        tolerance = 0.02 if name == "single" else 0
        np.testing.assert_allclose(rows, model[name].weight.detach().float(), 0, tolerance)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return torch.nn.functional.embedding(ids, self.weight.exp())


class Decaying(PositionWeightedModule):
    pass


def with_nan():
    module = nn.Embedding(10, 4)
    module.weight.data[7, 2] = torch.nan
    return module


REFUSED = {
    "max_norm": lambda: nn.Embedding(10, 4, max_norm=1),
    "mode='max'": lambda: nn.EmbeddingBag(10, 4, mode="max"),
    "overrides the forward": lambda: Scaled(10, 4),
    "parametrization": lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(10, 4)),
    "torch.float64": lambda: nn.Embedding(10, 4, dtype=torch.float64),
    "meta device": lambda: nn.Embedding(10, 4, device="meta"),
    "row 7, column 2 is nan": with_nan,
    "no weighted mean": lambda: bags(("t", 10, 4, ["f"], "MEAN"), weighted=True),
    "input_hash_func": lambda: zch(bags(TABLE), input_hash_func=torch.remainder),
    "two ZCH tables": lambda: zch(bags(TABLE, ("u", 10, 4, ["f"], "SUM"))),
    "uses a Decaying": lambda: FeatureProcessedEmbeddingBagCollection(
        bags(TABLE, weighted=True), {"f": Decaying(3)}
    ),
    "rows alone": lambda: torch.ao.nn.quantized.EmbeddingBag(10, 4),
    "is INT2": lambda: quantize_inference_model(
        nn.Sequential(bags(("t", 10, 16, ["f"], "SUM"))),
        per_table_weight_dtype={"t": torch.quint2x4},
    )[0],
    "FusedEmbeddingBagCollection": lambda: fuse_embedding_optimizer(
        bags(TABLE), torch.optim.SGD, {"lr": 0.1}, torch.device("cpu")
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refuses_by_name_what_it_cannot_serve_exactly(tmp_path, cause):
    model = nn.ModuleDict({"fine": nn.Embedding(3, 2), "odd": REFUSED[cause]()})
    with pytest.raises(Error, match=cause) as refusal:
        export(model, tmp_path)
    assert "'odd'" in str(refusal.value)

    assert export(model, tmp_path, exclude=["odd"]) == 1
    assert list(tables_in(tmp_path)) == ["fine"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int2"}, "dtype is 'int2'"),
        ({"dtype": {"usr": "int8"}}, "dtype names table 'usr'"),
        ({"ids": "zch"}, "ids is 'zch'; choose from exact"),
        ({"weighted": ["user"]}, "must be a list of the model's nn.EmbeddingBags"),
        ({"exclude": ["query.idz"]}, "exclude names 'query.idz'"),
        ({"exclude": "query"}, "must be a list"),
        ({"exclude": ["query", "candidate"]}, "has no embedding modules"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    with pytest.raises(Error, match=message):
        export(TwoTower(), tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_state_dict_is_pointed_to_import(tmp_path):
    with pytest.raises(Error, match="shardbag import"):
        export(TwoTower().state_dict(), tmp_path)


def test_short_updates_can_be_asked_for(tmp_path):
    export(nn.EmbeddingBag(4, 2), tmp_path, short_updates=True)
    assert ModelDirectory(tmp_path).newest().short_updates
