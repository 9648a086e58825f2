"""The config: which tables to serve, and what no checkpoint records about them."""

import difflib
import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.documents import read_document
from shardbag.model.id_policy import IdPolicyName
from shardbag.model.keyed import Keyed, KeyType, UnknownPolicy
from shardbag.model.schema import Dtype, Pooling, Schema, Sharding, Table

_AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Name = Annotated[str, Field(min_length=1)]
_Size = Annotated[int, Field(gt=0, lt=2**63)]


class _Section(BaseModel):
    # An unknown key is most likely a misspelt one, whose setting would silently be lost.
    model_config = ConfigDict(extra="forbid", frozen=True)


class TableConfig(_Section):
    """One entry of a config's `tables`."""

    name: _Name
    feature_names: list[_Name] | None = None
    pooling: Annotated[Literal["sum", "mean", "none"] | None, _AnyCase] = None
    is_weighted: bool | None = None
    dtype: Annotated[Dtype | None, _AnyCase] = None
    sharding: Annotated[Sharding, _AnyCase] = "auto"
    ids: Annotated[IdPolicyName, _AnyCase] = "exact"
    ids_per_bag: Annotated[float, Field(gt=0, le=1e9, allow_inf_nan=False)] = 1.0
    tensor: _Name | None = None
    checkpoint_dtype: Annotated[Dtype | None, _AnyCase] = None
    num_embeddings: _Size | None = None
    embedding_dim: _Size | None = None
    keys: _Name | None = None
    unknown: Annotated[UnknownPolicy | None, _AnyCase] = None
    default_row: list[Annotated[float, Field(allow_inf_nan=False)]] | None = None
    expected_keys: _Size | None = None
    input_hash_size: Annotated[int, Field(ge=0, lt=2**63)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return {k: v for k, v in entry.items() if v is not None or k not in cls.model_fields}

    @property
    def is_plain(self) -> bool:
        """Whether it says that the table has no keys."""
        return "ids" in self.model_fields_set and self.ids != "keyed"

    def keyed(self, key_type: KeyType, unknown: UnknownPolicy | None) -> Keyed:
        """Its settings, for a source with keys of this type."""
        default_rows = () if self.default_row is None else (tuple(self.default_row),)
        policy, is_stated = self.unknown or unknown or "error", self.expected_keys is not None
        return Keyed(key_type, policy, default_rows, is_size_stated=is_stated)


class Config(_Section):
    """The tables to serve, in output order."""

    tables: list[TableConfig]
    is_weighted: bool = False

    def table(
        self,
        entry: TableConfig,
        shape: tuple[int, int],
        pooling: Pooling | None,
        dtype: Dtype,
        keyed: Keyed | None = None,
    ) -> Table:
        """One of `tables`, with the arguments filling in what it leaves open."""
        stated = entry.pooling or pooling
        if stated is None:
            raise InvalidModel(
                f"table {entry.name!r}: its pooling is not stated, and no checkpoint records it; "
                "pass --pooling sum, mean or none, or set 'pooling' in a config "
                "(`shardbag inspect` drafts one)"
            )
        features = [entry.name] if entry.feature_names is None else entry.feature_names
        for setting in () if keyed else ("unknown", "default_row", "expected_keys"):
            if getattr(entry, setting) is not None:
                raise InvalidModel(f"table {entry.name!r} has no keys, so it takes no {setting!r}")
        return Table(
            entry.name,
            (entry.expected_keys or max(shape[0], 1)) if keyed else shape[0],
            shape[1],
            feature_names=tuple(features),
            pooling=stated,
            is_weighted=self.is_weighted if entry.is_weighted is None else entry.is_weighted,
            dtype=entry.dtype or dtype,
            sharding=entry.sharding,
            ids_per_bag=entry.ids_per_bag,
            ids="keyed" if keyed else entry.ids,
            keyed=keyed,
        )


def load_config(path: str | Path) -> Config:
    try:
        document = read_document(Path(path))
        if not isinstance(document, dict):
            raise InvalidModel("it must have the key 'tables', with a list of tables under it")
        return Config.model_validate(document)
    except InvalidModel as error:
        raise InvalidModel(f"config {path}: {error}") from None
    except ValidationError as error:
        # A misspelt key also shows as a missing one, which says less.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise InvalidModel(f"config {path}: {_explain(first, document)}") from None


def config_schema(
    config: Config, *, pooling: Pooling | None = None, dtype: Dtype | None = None
) -> Schema:
    """A schema for planning, from shapes alone. Pooling may be absent: no plan depends on it."""
    tables = []
    for entry in config.tables:
        keyed = entry.keyed("int64", None) if entry.ids == "keyed" or entry.keys else None
        rows = entry.expected_keys or entry.num_embeddings
        if rows is None or entry.embedding_dim is None:
            raise InvalidModel(
                f"table {entry.name!r}: without a checkpoint, the config must give its "
                f"{'expected_keys' if keyed else 'num_embeddings'} and embedding_dim"
            )
        shape = (rows, entry.embedding_dim)
        tables.append(config.table(entry, shape, pooling or "sum", dtype or "fp32", keyed))
    return Schema(tuple(tables))


def _explain(error: ErrorDetails, document: dict[str, Any]) -> str:
    """Say where the fault is as the user would: "table 'item'", not "tables.1"."""
    where, location = "", error["loc"]
    known = list(Config.model_fields)
    if len(location) > 1 and isinstance(index := location[1], int):
        entry = list(document["tables"])[index]
        name = entry.get("name") if isinstance(entry, dict) else None
        where = f"table {name!r}: " if name else f"table number {index + 1}: "
        location, known = location[2:], list(TableConfig.model_fields)
    key = str(location[0]) if location else ""
    given = reprlib.repr(error["input"])
    match error["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            return f"{where}unknown key {key!r}; {hint}"
        case "missing":
            return f"{where}{key!r} is missing"
        case "string_too_short":
            return f"{where}{key!r} has an empty name"
        case "model_type":
            return f"{where}it is {given}; write a table like {{name: item, pooling: sum}}"
        case "list_type":
            return f"{where}{key!r} is {given}; it must be a list, like [a, b]"
    return f"{where}{key!r} is {given}; {error['msg'].replace('Input should', 'it should')}"
