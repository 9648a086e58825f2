"""NumPy files, several sources in one model, and `verify` against them."""

import numpy as np
import pandas as pd
import pytest
import torch

from shardbag import Error, InvalidModel, hash_strings, publish_update
from tests.checkpoints.models import POSITIONS, bags, position_weighted, run_import
from tests.compatibility.user import run
from tests.support.cluster import Cluster, wait_until
from tests.support.keyed import stored_table
from tests.torch.zoo import stored_rows

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4) / 4
IDS = np.array([9, -4, 2])


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    "rows", [ROWS, np.asfortranarray(ROWS), ROWS.astype(">f8"), ROWS.astype(np.float16)]
)
def test_an_npy_file_is_a_plain_table(tmp_path, rows):
    np.save(tmp_path / "country.v2.npy", rows)
    run_import(tmp_path, tmp_path / "country.v2.npy")
    np.testing.assert_array_equal(stored_rows(tmp_path / "ctr")["country.v2"], ROWS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "keys", [IDS.astype(">i2"), np.array(["é", "", "7"]), np.array([b"a", b"b", b"c"])]
)
def test_an_archive_with_keys_is_a_keyed_table(tmp_path, save, keys):
    save(tmp_path / "item.npz", vectors=ROWS, ids=keys, step=7)
    run_import(tmp_path, tmp_path / "item.npz")
    keys = keys if keys.dtype.kind == "i" else hash_strings(keys.astype(str).tolist())
    assert stored_table(tmp_path / "ctr", "item") == dict(
        zip(keys.tolist(), ROWS.tolist(), strict=True)
    )


def test_an_archive_without_keys_has_a_table_for_each_matrix(tmp_path):
    np.savez(tmp_path / "all.npz", user=ROWS, item=2 * ROWS)
    run_import(tmp_path, tmp_path / "all.npz")
    np.testing.assert_array_equal(stored_rows(tmp_path / "ctr")["item"], 2 * ROWS)
    report = run_import(tmp_path, tmp_path / "all.npz", {"name": "user"})
    assert [tensor.name for tensor in report.skipped_tables] == ["all.item"]
    np.savez(tmp_path / "state.npz", **{"a.embedding_bags.t.weight": ROWS, "linear.weight": ROWS})
    assert [each.table.name for each in run_import(tmp_path, tmp_path / "state.npz").tables] == [
        "t"
    ]


def test_a_config_makes_a_plain_table_beside_other_arrays(tmp_path):
    np.savez(tmp_path / "item.npz", rows=ROWS, norms=IDS / 1)
    run_import(tmp_path, tmp_path / "item.npz", {"name": "item", "ids": "exact"})
    np.testing.assert_array_equal(stored_rows(tmp_path / "ctr")["item"], ROWS)


@pytest.mark.parametrize("name", ["day=1/part-0.parquet", "a.npy", "a.npz", "model.pt"])
def test_a_source_is_not_taken_for_the_model_directory(tmp_path, name):
    np.save(tmp_path / "item.npy", ROWS)
    (held := tmp_path / "ctr" / name).parent.mkdir(parents=True)
    held.touch()
    with pytest.raises(InvalidModel, match="ctr is a source to import, and not a model directory"):
        run_import(tmp_path, tmp_path / "item.npy")
    # The release imports a checkpoint there, and from then on the folder is a model.
    assert run_import(tmp_path, bags({"user": (9, 4)}).state_dict()).manifest.version == 1
    assert run_import(tmp_path, tmp_path / "item.npy").manifest.version == 2


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Touches(tmp_path / "touched")] * 3)
    np.save(tmp_path / "rows.npy", objects[:, None])
    np.savez(tmp_path / "item.npz", ids=objects, rows=ROWS)
    for name in ("rows.npy", "item.npz"):
        with pytest.raises(InvalidModel, match="holds Python objects, which are never unpickled"):
            run_import(tmp_path, tmp_path / name, trust_pickle=True)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": [1, 2, 1], "rows": ROWS}, r"key 1 \(row 0 of \S+item.npz\) is repeated in row 2"),
        (
            {"ids": IDS, "rows": np.where(ROWS == 1, np.inf, ROWS)},
            r"key -4 .*item.npz\), column 0 is inf",
        ),
        ({"ids": IDS[:2], "rows": ROWS}, "its keys must be 3 integers or strings"),
        ({"ids": IDS, "user": ROWS, "item": ROWS}, "does not show which of its arrays"),
        ({"ids": IDS, "counts": IDS, "rows": ROWS}, r"'counts' \(int64\[3\]\)"),
        ({"ids": IDS[:, None], "rows": ROWS}, r"'ids' \(int64\[3, 1\]\).* flat integers"),
        ({"ids": IDS[:, None] / 1, "rows": ROWS}, r"'ids' \(float64\[3, 1\]\)"),
        ({"ids": IDS / 1, "counts": IDS, "rows": ROWS}, r"'ids' \(float64\[3\]\)"),
        ({"ids": IDS / 1, "user": ROWS, "item": ROWS}, "write 'ids: exact'"),
        ({"ids": {"a": 0, "b": 1, "c": 2}, "rows": ROWS}, "holds Python objects"),
        ({"rows": ROWS.astype(int)}, r"'rows' \(int64\[3, 4\]\)"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "item.npz", **arrays)
    with pytest.raises(InvalidModel, match=message):
        run_import(tmp_path, tmp_path / "item.npz")
    assert not list(tmp_path.glob("ctr/*"))


@pytest.mark.parametrize("name", ["item.npy", "item.npz"])
def test_damage_is_refused(tmp_path, name):
    (np.save if name == "item.npy" else np.savez)(path := tmp_path / name, ROWS)
    whole = path.read_bytes()
    flipped = whole.replace(ROWS[1].tobytes(), bytes(16)) if name == "item.npz" else 2 * whole
    for content in (whole[:-9], whole[:60], flipped):
        path.write_bytes(content)
        with pytest.raises(InvalidModel, match=f"{name} is a truncated or damaged NumPy file"):
            run_import(tmp_path, path)


def test_keys_in_a_file_of_their_own_need_a_config(tmp_path):
    np.save(tmp_path / "item.npy", ROWS)
    np.save(tmp_path / "ids.npy", IDS)
    sources = [tmp_path / "item.npy", tmp_path / "ids.npy"]
    with pytest.raises(InvalidModel, match=r"ids.npy does not show .* in one \.npz"):
        run_import(tmp_path, sources)
    run_import(tmp_path, sources, {"name": "item", "keys": "ids"})
    assert list(stored_table(tmp_path / "ctr", "item")[-4]) == ROWS[1].tolist()


def test_keyed_settings_need_keys_and_skip_refuses_position_weights(tmp_path):
    state = position_weighted().state_dict() | {"item_keys": torch.arange(53) * 1000}
    entry = {"name": "item", "feature_names": ["history"]}
    for settings, message in [
        ({"unknown": "zeros"}, "has no keys, so it takes no 'unknown'"),
        ({"ids": "keyed"}, "say which tensor has its keys"),
        ({"keys": "item_keys", "unknown": "skip"}, "positions are weighed before keys are found"),
    ]:
        with pytest.raises(InvalidModel, match=message):
            run_import(tmp_path, state, entry | settings)


def test_several_sources_make_one_model_that_verify_checks(tmp_path):
    random = np.random.default_rng(0)
    torch.save(bags({"user": (9, 4)}).state_dict(), tmp_path / "towers.pt")
    state = position_weighted().state_dict() | {"item_keys": torch.arange(53) * 1000}
    torch.save(state, tmp_path / "ranker.pt")
    np.save(tmp_path / "country.npy", ROWS)
    skus = [f"sku-{number}" for number in range(500)]
    pd.DataFrame({"sku": skus, "v": list(random.normal(size=(500, 4)))}).to_parquet(
        tmp_path / "sku.parquet"
    )
    sources = [tmp_path / name for name in ("towers.pt", "country.npy", "sku.parquet")]
    run("import", *sources, tmp_path / "plain", "--pooling=sum", "--unknown=skip")
    assert "sku" in (shown := run("inspect", tmp_path / "plain")) and "unknown: skip" in shown

    (config := tmp_path / "tables.yaml").write_text(
        """
        tables:
        - {name: user}
        - {name: country}
        - {name: sku, unknown: default, default_row: [1, 2, 3, 4e-1], dtype: int8, pooling: mean}
        - {name: item, feature_names: [history], keys: item_keys, unknown: zeros}
        """
    )
    options = [*sources, tmp_path / "ranker.pt", f"--config={config}", "--pooling=sum"]
    run("import", *options, model := tmp_path / "model")
    with Cluster(model, 2, "--poll-seconds=0.02") as cluster:
        assert "matches" in run("verify", cluster.address, *options, "--rows=500")
        answer = cluster.router.json("/v1/lookup", {"features": {"history": [[1, 2000]]}})
        row = state["_embedding_bag_collection.embedding_bags.item.weight"][2]
        np.testing.assert_allclose(answer["values"][0], POSITIONS[1] * row, rtol=1e-6)

        for update in [{"tables": {"sku": (["sku-7"], ROWS[:1])}}, {"delete": {"item": [2000]}}]:
            version = publish_update(model, **update)
            wait_until(lambda v=version: cluster.router.json("/v1/model")["version"] == v, "served")
            with pytest.raises(Error, match=f"in {version - 1} of 4 tables"):
                run("verify", cluster.address, *options, "--rows=500")
