"""Finds the id map of a table that uses zero-collision hashing (ZCH)."""

import re
from collections.abc import Sequence

import numpy as np

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.matching import TensorCatalog, owners, table_name
from shardbag.checkpoints.tensors import Tensor
from shardbag.model.id_map import IdMap, KeysByRow, keys_by_row

_MODULES = "_managed_collision_collection._managed_collision_modules."
_RAW_IDS, _ROWS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
_MARKER = re.compile(rf"(?<![^.])({_RAW_IDS}|{_ROWS}|_hash_zch_identities)\Z")


def map_prefix(table: Tensor, catalog: TensorCatalog) -> str | None:
    """Where the state of the module that maps this table's ids is, if one does."""
    for owner in owners(table):
        prefix = f"{owner}{_MODULES}{table_name(table)}."
        if catalog.names.starting_with(prefix):
            return prefix
    return None


def refuse_stray_maps(tensors: Sequence[Tensor]) -> None:
    """A map that is not wrapped with its table may belong to any table."""
    claimed = {
        f"{owner}{_MODULES}{table_name(table)}." for table in tensors for owner in owners(table)
    }
    for tensor in tensors:
        if (marker := _MARKER.search(tensor.name)) and tensor.name[: marker.start()] not in claimed:
            raise InvalidModel(
                f"the checkpoint uses zero-collision hashing (it holds {tensor.name!r}), but not "
                "inside a ManagedCollisionEmbeddingBagCollection or "
                "ManagedCollisionEmbeddingCollection, so it does not show for which table"
            )


def read_id_map(prefix: str, num_rows: int, catalog: TensorCatalog) -> tuple[IdMap, list[int]]:
    """The map, and the rows at which it was cut among ranks, from 0 to `num_rows`."""
    state = {t.name.removeprefix(prefix): t for t in catalog.names.starting_with(prefix)}
    if _RAW_IDS not in state or _ROWS not in state:
        is_hash = "_hash_zch_identities" in state
        raise InvalidModel(
            f"its ids are mapped by {'multi-probe ZCH' if is_hash else 'an unknown module'} "
            f"({prefix[:-1]!r}); only MCHManagedCollisionModule can be served exactly"
        )
    cuts = [0, num_rows]
    if "_output_segments_tensor" in state:
        segments = state["_output_segments_tensor"].vector(["int64"])
        _check_cuts(cuts := segments[segments >= 0].tolist(), num_rows)
    raw_ids, rows = (state[name].vector(["int64"]) for name in (_RAW_IDS, _ROWS))
    if (
        len(raw_ids) != num_rows
        or len(rows) != num_rows
        or rows.min() < 0
        or rows.max() >= num_rows
    ):
        raise InvalidModel(f"its ZCH map ({prefix[:-1]!r}) does not fit its {num_rows} rows")
    if len(cuts) == 2 and np.any(raw_ids[1:] < raw_ids[:-1]):
        raise InvalidModel(
            f"the raw ids of its ZCH map ({prefix[:-1]!r}) are not sorted, as when it was sharded; "
            "load the checkpoint into an unsharded model, and import that model's state dict"
        )
    return IdMap(raw_ids, rows), cuts


def sharded_keys(joined: IdMap, cuts: list[int], input_hash_size: int | None) -> KeysByRow:
    if input_hash_size is None:
        raise InvalidModel(
            f"its ZCH map was sharded over {len(cuts) - 1} ranks. An unknown id gets the last row "
            "of its rank, which depends on the input_hash_size of its MCHManagedCollisionModule, "
            "and no checkpoint records that; pass --input-hash-size, or set 'input_hash_size' in "
            f"a config (TorchRec's default is {2**63 - 1})"
        )
    by_row = keys_by_row(joined, cuts, input_hash_size)
    if len(by_row.strays):
        raise InvalidModel(
            f"with an input_hash_size of {input_hash_size}, id {by_row.strays[0]} would go to "
            "another rank than the one whose map has it, so the model has another input_hash_size. "
            "If it was trained on several numbers of ranks, use `shardbag.torch.export`"
        )
    return by_row


def _check_cuts(cuts: list[int], num_rows: int) -> None:
    if cuts[:1] != [0] or cuts[-1] != num_rows or cuts != sorted(set(cuts)):
        raise InvalidModel(
            f"its ZCH map has the output range {cuts}, not [0, {num_rows}]; "
            "a map with an output offset or another size than its table cannot be served"
        )
