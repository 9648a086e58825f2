"""The work of each command grows in step with the number of tables. It is counted, not timed."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from shardbag.base.errors import Error
from shardbag.checkpoints.draft import draft_config
from shardbag.checkpoints.formats.detect import open_sources
from shardbag.checkpoints.importer import import_checkpoint
from shardbag.cli.commands.inspect import inspect_command
from shardbag.cli.commands.plan import plan_command
from shardbag.cli.render.import_report import print_import
from shardbag.model.model import Model
from shardbag.planner.planner import make_plan
from shardbag.request.batch import JaggedBatch
from shardbag.verify import compare

FEW, MANY = 20, 160
ROWS, IDS = np.ones((5, 4), np.float32), np.arange(5)
ZCH = "_managed_collision_collection._managed_collision_modules"


def lines_run(work):
    """Lines, since a loop over all tables need not call anything."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if "shardbag" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def bags(names):
    return {f"m.embedding_bags.{name}.weight": ROWS for name in names}


def collections(names):
    return {f"{name}.embedding_bags.t.weight": ROWS for name in names}


def plain_modules(names):
    return {f"m.{name}.weight": ROWS for name in names}


def position_weighted(names):
    return bags(names) | {f"m._feature_processors.position_weights.{n}": ROWS[0] for n in names}


def zch(names):
    parts = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
    return bags(names) | {f"m.{ZCH}.{name}.{part}": IDS for name in names for part in parts}


def quantized(names):
    return {f"m.embedding_bags.{name}.weight": np.zeros((5, 16), np.uint8) for name in names} | {
        "m.tbes.0.weights_tys": np.full(len(names), 2, np.uint8),
        "m.tbes.0.rows_per_table": np.full(len(names), 5),
        "m.tbes.0.D_offsets": np.arange(len(names) + 1) * 8,
    }


def arrays(names):
    return dict.fromkeys(names, ROWS)


def keyed_arrays(names):
    return arrays(names) | {f"{name}_ids": IDS for name in names}


def saved(folder, form, tensors):
    if form == "safetensors":
        save_file(tensors, folder / "model.safetensors")
    elif form == "npz":
        np.savez(folder / "model.npz", **tensors)
    else:
        for name, array in tensors.items():
            np.save(folder / name, array)
    return sorted(folder.iterdir())


def names_of(count):
    return [f"t{number:04}" for number in range(count)]


def assert_linear(tmp_path, steps):
    """`steps` gives each step's name and work, for a folder and the names of some tables."""
    counts = {}
    # The first round pays for imports and caches.
    for count in 4, FEW, MANY:
        (folder := tmp_path / str(count)).mkdir()
        counts[count] = {name: lines_run(work) for name, work in steps(folder, names_of(count))}
    growth = {name: counts[MANY][name] / few for name, few in counts[FEW].items()}
    assert {name: times for name, times in growth.items() if times > 1.1 * MANY / FEW} == {}


@pytest.mark.parametrize(
    ("form", "state", "entry"),
    [
        ("safetensors", bags, None),
        ("safetensors", bags, lambda name: {"name": name}),
        ("safetensors", bags, lambda name: {"name": name, "tensor": f"{name}.weight"}),
        ("safetensors", collections, lambda name: {"name": f"{name}.t"}),
        ("safetensors", plain_modules, lambda name: {"name": name}),
        ("safetensors", position_weighted, None),
        ("safetensors", zch, None),
        ("safetensors", quantized, None),
        ("npz", arrays, None),
        ("npz", keyed_arrays, lambda name: {"name": name, "keys": f"{name}_ids"}),
        ("npy", arrays, None),
    ],
)
def test_inspecting_and_importing_a_checkpoint(tmp_path, form, state, entry):
    def steps(folder, names):
        paths, config = saved(folder, form, state(names)), None
        if entry:
            config = folder / "config.json"
            config.write_text(json.dumps({"tables": list(map(entry, names))}))

        def run_import():
            report = import_checkpoint(paths, folder / "ctr", config=config, pooling="sum")
            print_import(report, folder / "ctr")
            assert len(report.tables) == len(names)

        yield "inspect", lambda: draft_config(open_sources(paths).tensors)
        yield "import", run_import

    assert_linear(tmp_path, steps)


def test_an_archives_arrays_are_not_all_held_open(tmp_path):
    paths, held = saved(tmp_path, "npz", arrays(names_of(FEW))), set()
    process = psutil.Process()
    import_checkpoint(
        paths, tmp_path / "ctr", pooling="sum", progress=lambda *_: held.add(process.num_fds())
    )
    assert max(held) - min(held) < FEW // 2


def test_planning_showing_and_verifying_a_model(tmp_path, monkeypatch):
    # Only what verify does around its lookups is counted, so it needs no service.
    checked = []
    monkeypatch.setattr(compare, "_check", lambda *args: checked.extend(args[3]))

    def steps(folder, names):
        paths, model_dir = saved(folder, "safetensors", bags(names)), str(folder / "ctr")
        schema = import_checkpoint(paths, model_dir, pooling="sum").manifest.schema
        model = Model("id", "ctr", 1, "uid", schema, make_plan(schema, 4, sharding="row_wise"))
        client = SimpleNamespace(
            model=lambda _: model, _client=SimpleNamespace(_use_no_copies=lambda: None)
        )
        config, sample = folder / "config.json", folder / "sample.npz"
        shape = {"num_embeddings": 5, "embedding_dim": 4}
        config.write_text(json.dumps({"tables": [{"name": name} | shape for name in names]}))
        ones = np.ones(len(names), np.int64)
        np.savez(sample, keys=names, values=ones, lengths=ones)

        def verify(requests):
            checked.clear()
            with pytest.raises(Error, match="nothing was checked"):
                compare.verify(client, open_sources(paths).tensors, requests=requests)
            assert len(checked) == len(names)

        yield "inspect", lambda: inspect_command(model_dir, check=True)
        yield "plan", lambda: plan_command(4, model_dir)
        yield "plan a config", lambda: plan_command(4, str(config), sharding="row_wise")
        yield "plan for traffic", lambda: plan_command(4, model_dir, requests=sample, as_json=True)
        yield "plan in just enough", lambda: plan_command(4, model_dir, memory=20 * len(names))
        yield "verify", lambda: verify(None)
        yield "verify requests", lambda: verify([JaggedBatch(names, ones, ones)])

    assert_linear(tmp_path, steps)
