"""Whether a version's table computes what a module's own would."""

from typing import Any

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Schema, Table


def check_table(
    own: Table,
    name: str,
    schema: Schema,
    where: str,
    *,
    is_plain: bool,
    only_reads: bool = False,
) -> Table:
    """Give table `name` of `schema`. Its dtype and its policy for raw ids are free.

    A plain nn module has no feature names, and only its callers know whether it is weighted.
    For a module that `only_reads`, the table may have grown, or be keyed.
    """
    if (served := schema.by_name.get(name)) is None:
        raise InvalidModel(
            f"{where} has no table {name!r}; it has {list(schema.by_name)!s:.500}. "
            "Export this model, or list the table's module in exclude=[...]"
        )
    if not is_plain and not set(own.feature_names) <= set(served.feature_names):
        raise InvalidModel(
            f"table {name!r} has features {list(own.feature_names)} in the model, "
            f"but {list(served.feature_names)} in {where}"
        )
    features = served.feature_names[:1] if is_plain else own.feature_names
    theirs = _facts(served, features)
    if served.keyed and only_reads:
        # The module's ids are its keys, whether or not the module has a ZCH map for them.
        theirs |= {"num_embeddings": own.num_embeddings, "ZCH": own.id_policy.has_id_map}
    elif served.keyed:
        raise InvalidModel(f"table {name!r} is keyed in {where}, and the model's rows have no keys")
    has_grown = only_reads and served.num_embeddings > own.num_embeddings
    if has_grown and served.id_policy.can_grow:
        theirs["num_embeddings"] = own.num_embeddings
    for fact, ours in _facts(own, own.feature_names).items():
        if ours != theirs[fact] and not (is_plain and fact == "is_weighted"):
            why = f"; with ids: {served.ids}, more rows would move its ids to other rows"
            raise InvalidModel(
                f"table {name!r} has {fact} = {ours} in the model, but {theirs[fact]} in {where}"
                + (why if has_grown and fact == "num_embeddings" else "")
            )
    return served


def position_weights(table: Table, features: tuple[str, ...]) -> list[tuple[float, ...]]:
    return list(map(table.position_weights_of, features))


def _facts(table: Table, features: tuple[str, ...]) -> dict[str, Any]:
    return {
        "num_embeddings": table.num_embeddings,
        "embedding_dim": table.embedding_dim,
        "pooling": table.pooling,
        "is_weighted": table.is_weighted,
        "ZCH": table.id_policy.has_id_map,
        "position weights per feature": list(map(len, position_weights(table, features))),
    }
