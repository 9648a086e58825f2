"""Models that TorchRec has quantized keep their codes, scales and biases."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types as split_scale_and_bias,
)

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.draft import draft_config
from shardbag.checkpoints.formats.detect import open_checkpoint
from tests.checkpoints.models import bags, run_import
from tests.store.models import read_back

pytestmark = pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated")
TYPES = {"int8": torch.qint8, "int4": torch.quint4x2, "fp16": torch.float16}
SHAPES = {"a": (9, 16), "b": (9, 64), "c": (5, 8)}


def quantize(collection, dtype="int8", split=False, **options):
    model = nn.ModuleDict({"sparse": collection})
    if split:
        split_scale_and_bias(model, [EmbeddingBagCollection])
    model = quantize_inference_model(model, quantization_dtype=TYPES[dtype], **options)
    state = model.state_dict()
    if split:  # torch.save refuses views of one storage that differ in dtype.
        state = {name: getattr(tensor, "elem", tensor).clone() for name, tensor in state.items()}
    return model["sparse"], state


def assert_rows_are_the_modules(tmp_path, module, shapes):
    ids = torch.cat([torch.arange(9) % rows for rows, _ in shapes.values()])
    outputs = module(KeyedJaggedTensor(list(shapes), ids, lengths=torch.ones_like(ids)))
    rows = read_back(tmp_path / "ctr")
    for name, (count, _) in shapes.items():
        expected = outputs[name].values() if isinstance(outputs, dict) else outputs[name]
        np.testing.assert_allclose(rows[name], expected[:count].numpy(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_rows_are_what_the_quantized_module_gives(tmp_path, dtype, split):
    module, state = quantize(bags(SHAPES), dtype, split)
    report = run_import(tmp_path, state)
    assert {(item.table.dtype, item.loss.max_error) for item in report.tables} == {(dtype, 0)}
    assert_rows_are_the_modules(tmp_path, module, SHAPES)


def test_a_sequence_collection_from_safetensors(tmp_path):
    torch.manual_seed(0)
    shapes = {"b": (9, 8), "a": (5, 8)}
    tables = [EmbeddingConfig(*shape, name, feature_names=[name]) for name, shape in shapes.items()]
    module, state = quantize(EmbeddingCollection(tables))
    save_file({name: tensor.clone() for name, tensor in state.items()}, tmp_path / "model")
    run_import(tmp_path, tmp_path / "model", pooling="none")
    assert_rows_are_the_modules(tmp_path, module, shapes)


def test_codes_are_not_quantized_again(tmp_path):
    module, state = quantize(bags(SHAPES))
    # Codes that do not span 0 to 255 would get another scale from a second quantization.
    state["sparse.embedding_bags.a.weight"][:, 4:] //= 3
    run_import(tmp_path, state, dtype="int8")
    assert_rows_are_the_modules(tmp_path, module, SHAPES)


def test_another_dtype_converts_the_values_and_reports_the_loss(tmp_path):
    module, state = quantize(bags(SHAPES))
    assert all(
        item.loss.max_error > 0.01 for item in run_import(tmp_path, state, dtype="int4").tables
    )
    run_import(tmp_path, state, dtype="fp32")
    assert_rows_are_the_modules(tmp_path, module, SHAPES)


def test_dims_that_padding_hides_are_asked_for(tmp_path):
    shapes = {"a": (9, 16), "b": (9, 24)}
    module, state = quantize(bags(shapes))
    with pytest.raises(InvalidModel, match=r"\(int8 of dim 16 or int8 of dim 24\); give its"):
        run_import(tmp_path, state)
    with pytest.raises(InvalidModel, match="which is not what the config says"):
        run_import(tmp_path, state, {"name": "a", "embedding_dim": 20})
    run_import(tmp_path, state, *({"name": n, "embedding_dim": s[1]} for n, s in shapes.items()))
    assert_rows_are_the_modules(tmp_path, module, shapes)


def test_without_the_collections_lists_the_config_must_state_the_layout(tmp_path):
    module, state = quantize(bags({"a": (9, 16)}))
    state = {name: tensor for name, tensor in state.items() if ".tbes." not in name}
    entry = {"name": "a", "embedding_dim": 16}
    with pytest.raises(InvalidModel, match="give its embedding_dim and checkpoint_dtype"):
        run_import(tmp_path, state, entry)
    assert "checkpoint_dtype:  # required" in draft_config(
        open_checkpoint(tmp_path / "model.pt").tensors
    )
    with pytest.raises(InvalidModel, match="rows of 32 bytes are not fp32 of dim 16"):
        run_import(tmp_path, state, entry | {"checkpoint_dtype": "fp32"})
    run_import(tmp_path, state, entry | {"checkpoint_dtype": "int8"})
    assert_rows_are_the_modules(tmp_path, module, {"a": (9, 16)})


def test_the_draft_has_the_real_dims(tmp_path):
    module, state = quantize(bags(SHAPES), "int4")
    torch.save(state, tmp_path / "model.pt")
    (tmp_path / "draft.yaml").write_text(
        draft_config(open_checkpoint(tmp_path / "model.pt").tensors)
    )
    run_import(tmp_path, tmp_path / "model.pt", config=tmp_path / "draft.yaml")
    assert_rows_are_the_modules(tmp_path, module, SHAPES)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("embedding_bags.c.weight_qscale", lambda t: t / 0, "table 'c': row 0 holds a NaN or an"),
        ("embedding_bags.c.weight_qbias", lambda t: t[1:], "needs a float16 scale and bias"),
        ("tbes.0.weights_tys", lambda t: t * 0 + 4, "type number 4; only fp32"),
        ("tbes.0.index_remappings_array", lambda t: t.new_zeros(9), "pruned tables"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, name, change, message):
    _, state = quantize(bags(SHAPES), split=True)
    state[f"sparse.{name}"] = change(state[f"sparse.{name}"])
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, state)
