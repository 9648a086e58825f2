"""What cannot be served is refused by name if it may be a table, and otherwise stops nothing."""

import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from shardbag.base.errors import InvalidModel
from tests.checkpoints.models import run_import, seeded_rows
from tests.checkpoints.test_commands import shardbag
from tests.store.models import read_back

# torch warns that much of what is saved here is in beta or deprecated.
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
ROWS = seeded_rows({"a": (6, 4)})["a"]
GOOD = {"embedding_bags.good.weight": ROWS}


def embedding():
    return nn.Embedding.from_pretrained(ROWS.clone(), freeze=False)


def quantized(qconfig):
    model = quantization.quantize_dynamic(nn.Sequential(embedding()), {nn.Embedding: qconfig})
    # A copy, since torch's scales point into the module's memory without keeping it.
    state = model[0].state_dict()
    weight = state["_packed_params._packed_weight"]
    scales, zeros = (
        weight.q_per_channel_scales().clone(),
        weight.q_per_channel_zero_points().clone(),
    )
    copied = torch.quantize_per_channel(weight.dequantize(), scales, zeros, 0, weight.dtype)
    return state | {"_packed_params._packed_weight": copied}


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


# What one embedding module saves, and what is said of it.
MODULES = {
    "torch_ao": (
        lambda: quantized(quantization.float_qparams_weight_only_qconfig),
        "quantized by torch.ao",
    ),
    "torch_ao_4bit": (
        lambda: quantized(quantization.float_qparams_weight_only_qconfig_4bit),
        "quantized by torch.ao",
    ),
    "zero_3": (lambda: {"weight": torch.empty(0)}, "not gathered before saving"),
    "pruned": (
        lambda: prune.l1_unstructured(embedding(), "weight", 0.5).state_dict(),
        "by pruning",
    ),
    "weight_norm": (lambda: nn.utils.weight_norm(embedding()).state_dict(), "by weight norm"),
    "spectral_norm": (lambda: nn.utils.spectral_norm(embedding()).state_dict(), "spectral norm"),
    "parametrized": (
        lambda: parametrizations.weight_norm(embedding()).state_dict(),
        "by a parametrization",
    ),
    "peft": (
        lambda: {"base_layer.weight": ROWS, "lora_embedding_A.default": ROWS.T[:2]},
        "has a LoRA adapter",
    ),
    "peft_adapter_alone": (lambda: {"lora_embedding_A": ROWS.T[:2]}, "has a LoRA adapter"),
    "loralib": (lambda: {"weight": ROWS, "lora_A": ROWS.T[:2]}, "has a LoRA adapter"),
    "scaled": (lambda: {"weight": ROWS.half(), "weight_scale": ROWS[:, :1]}, "scale of its own"),
    "scaled_bytes": (lambda: {"weight": ROWS.byte(), "weight_scale": ROWS[0]}, "scale of its own"),
    "flat_parameter": (lambda: {"_flat_param": ROWS.flatten()}, "FSDP's flat parameter"),
    "numpy": (lambda: {"weight": ROWS.numpy()}, "saved as a Python object"),
    "csr": (lambda: {"weight": ROWS.to_sparse_csr()}, "not stored as plain dense"),
    "nested": (
        lambda: {"weight": torch.nested.nested_tensor([ROWS[0], ROWS[1, :2]])},
        "not stored as plain dense",
    ),
    "meta": (lambda: {"weight": ROWS.to("meta")}, "holds no values"),
    "complex": (lambda: {"weight": ROWS.cfloat()}, "is complex64"),
    "float8": (lambda: {"weight": ROWS.to(torch.float8_e4m3fn)}, "is float8_e4m3fn"),
}


@pytest.mark.parametrize("collection", ["embedding_bags", "embeddings"])
@pytest.mark.parametrize("form", MODULES)
def test_a_table_is_refused_unless_the_config_leaves_it_out(tmp_path, form, collection):
    make, why = MODULES[form]
    with pytest.raises(InvalidModel, match=f"table 't': '{collection}.t.weight' .*{why}"):
        run_import(tmp_path, GOOD | under(f"{collection}.t.", make()))
    assert not (tmp_path / "ctr").exists()

    draft = shardbag("inspect", tmp_path / "model.pt")
    [line] = [line for line in draft.splitlines() if line.startswith("# LEFT OUT")]
    assert "table 't'" in line and why in line
    (tmp_path / "draft.yaml").write_text(draft)
    options = ["--pooling=sum", "--config", tmp_path / "draft.yaml"]
    output = shardbag("import", tmp_path / "model.pt", tmp_path / "ctr", *options)
    [line] = [line for line in output.splitlines() if f"Skipped {collection}.t.weight " in line]
    assert why in line
    np.testing.assert_equal(read_back(tmp_path / "ctr"), {"good": ROWS.numpy()})


@pytest.mark.parametrize("form", MODULES)
def test_a_plain_embedding_is_refused_with_the_cause(tmp_path, form):
    make, why = MODULES[form]
    for config in [], [{"name": "item"}]:
        with pytest.raises(InvalidModel, match=why):
            run_import(tmp_path, under("item.", make()), *config)
    with pytest.raises(InvalidModel, match=why):
        shardbag("inspect", tmp_path / "model.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_other_layers_stop_nothing(tmp_path, zipped):
    layers = {name: make() for name, (make, _) in MODULES.items()}
    layers["dynamic"] = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))).state_dict()
    layers["blocks"] = ROWS.to_sparse_bsr((2, 2))
    torch.save(GOOD | layers, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    run_import(tmp_path, tmp_path / "model.pt")
    np.testing.assert_equal(read_back(tmp_path / "ctr"), {"good": ROWS.numpy()})
    assert "- name: good" in shardbag("inspect", tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("form", "stored"), [("pruned", "weight_orig"), ("peft", "base_layer.weight")]
)
def test_naming_the_stored_rows_does_not_serve_them(tmp_path, form, stored):
    make, why = MODULES[form]
    with pytest.raises(InvalidModel, match=why):
        run_import(tmp_path, under("item.", make()), {"name": "item", "tensor": stored})


@pytest.mark.parametrize("form", ["zero_3", "pruned", "torch_ao", "numpy"])
def test_a_distributed_checkpoint_is_held_to_the_same(tmp_path, form):
    make, why = MODULES[form]
    dcp.save(GOOD | under("embeddings.t.", make()), checkpoint_id=tmp_path / "dcp", no_dist=True)
    with pytest.raises(InvalidModel, match=f"table 't'.*{why}"):
        run_import(tmp_path, tmp_path / "dcp")


@pytest.mark.parametrize(
    ("content", "why"),
    [({"embeddings.t.weight": ROWS.numpy()}, "Python object"), ({"mp_world_size": 2}, "DeepSpeed")],
)
def test_a_trusted_pickle_is_held_to_the_same(tmp_path, content, why):
    with pytest.raises(InvalidModel, match=f"{why}.*(as a tensor|model-parallel)"):
        run_import(tmp_path, GOOD | content | {"loss": nn.BCELoss()}, trust_pickle=True)


def test_an_ungathered_table_in_safetensors(tmp_path):
    save_file(GOOD | {"embedding_bags.t.weight": torch.empty(0)}, tmp_path / "model")
    with pytest.raises(InvalidModel, match=r"table 't'.*not gathered before saving"):
        run_import(tmp_path, tmp_path / "model")


def test_a_flattened_table_is_refused_and_a_norm_is_not_taken_for_one(tmp_path):
    with pytest.raises(InvalidModel, match=r"table 't'.* has shape \[24\].*FSDP"):
        run_import(tmp_path, GOOD | {"embedding_bags.t.weight": ROWS.flatten()})
    norms = {
        "layer": nn.LayerNorm(4),
        "rms": nn.RMSNorm(4),
        "patch": nn.Conv2d(1, 1, 1, bias=False),
    }
    report = run_import(tmp_path, GOOD | under("embeddings.", nn.ModuleDict(norms).state_dict()))
    assert [item.table.name for item in report.tables] == ["good"]
    assert [tensor.name for tensor in report.skipped_tables] == ["embeddings.rms.weight"]


def test_a_weight_that_is_saved_beside_its_original_is_the_table(tmp_path):
    run_import(tmp_path, GOOD | {"embedding_bags.good.weight_orig": ROWS + 1})
    np.testing.assert_equal(read_back(tmp_path / "ctr"), {"good": ROWS.numpy()})


def test_other_state_of_a_tables_module_is_pointed_out(tmp_path):
    module = torch.ao.nn.qat.Embedding(6, 4, qconfig=quantization.default_embedding_qat_qconfig)
    [note] = run_import(tmp_path, GOOD | under("embeddings.t.", module.state_dict())).notes
    assert "table 't' saved more than its weight, such as 'embeddings.t.weight_fake_quant" in note


def test_of_two_state_dicts_the_one_that_is_left_is_named(tmp_path):
    content = {"model": GOOD, "ema": {name: rows + 1 for name, rows in GOOD.items()}}
    with pytest.raises(InvalidModel, match=r"could be 'model\..*'ema\."):
        run_import(tmp_path, content, {"name": "good"})
    report = run_import(tmp_path, content, {"name": "model.good"})
    assert [tensor.name for tensor in report.skipped_tables] == ["ema.embedding_bags.good.weight"]


def test_an_exported_program_is_refused_with_advice_that_works(tmp_path):
    path = tmp_path / "exported" / "model.pt2"
    path.parent.mkdir()
    torch.export.save(torch.export.export(nn.Sequential(embedding()), (torch.tensor([1]),)), path)
    for checkpoint in path, path.parent:
        with pytest.raises(InvalidModel, match=r"is a \.pt2 archive from torch\.export"):
            run_import(tmp_path, checkpoint)
    run_import(tmp_path, torch.export.load(path).state_dict, {"name": "0"})
    np.testing.assert_equal(read_back(tmp_path / "ctr"), {"0": ROWS.numpy()})


def test_other_archives_are_refused_as_what_they_are(tmp_path):
    torch.jit.save(torch.jit.script(embedding()), tmp_path / "script.pt")
    with pytest.raises(InvalidModel, match="is a TorchScript archive"):
        run_import(tmp_path, tmp_path / "script.pt")
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.write(tmp_path / "script.pt", "script.pt")
    with pytest.raises(InvalidModel, match=r"a zip archive that torch\.save did not write"):
        run_import(tmp_path, tmp_path / "model.zip")
