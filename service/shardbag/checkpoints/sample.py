"""Reads a sample of real requests, for the planner. No code in the file is run."""

import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.base.strict_json import RepeatedKey, without_repeats
from shardbag.request.batch import JaggedBatch
from shardbag.request.json_lookup import fields_of, request_from

_ZIP_MAGIC, _PICKLE_MAGIC = b"PK", b"\x80"
_ARRAYS = ("keys", "values", "lengths", "offsets")
_SPACE = re.compile(r"\s*")


def read_sample(path: str | Path) -> list[JaggedBatch]:
    """JSON or JSON Lines as for HTTP, an `.npz`, or a `torch.save` file. The content says which."""
    try:
        batches = [batch for batch in _read(Path(path)) if batch.keys and batch.batch_size]
    except OSError as error:
        raise InvalidRequest(f"requests {path}: cannot read it: {error.strerror}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"requests {path}: {error}") from None
    if not batches:
        raise InvalidRequest(f"requests {path}: it holds no request with a feature and a sample")
    return batches


def _read(path: Path) -> list[JaggedBatch]:
    with path.open("rb") as file:
        start = file.read(2)
        if not start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
            return list(_from_json(start + file.read()))
    saved = _load_npz(path) if _is_npz(path) else _load_torch(path)
    return list(map(_from_arrays, saved if isinstance(saved, list | tuple) else [saved]))


def _from_json(data: bytes) -> Iterator[JaggedBatch]:
    for number, document in enumerate(_documents(data), 1):
        try:
            request = request_from(fields_of(document))
        except InvalidRequest as error:
            raise InvalidRequest(f"request {number}: {error}") from None
        for part in request.parts:
            # In a variable batch, a key's few bags stand for all of the request's samples.
            sizes = [part.batch_size] * len(part.keys)
            yield (
                part
                if part.batch_size == request.batch_size
                else JaggedBatch(
                    part.keys,
                    part.values,
                    part.lengths,
                    batch_size=request.batch_size,
                    batch_size_per_key=sizes,
                )
            )


def _documents(data: bytes) -> Iterator[Any]:
    """The requests of one JSON text, or of several in a row. Each may be a list of requests."""
    decoder, at = json.JSONDecoder(object_pairs_hook=without_repeats), 0
    try:
        text = data.decode("utf-8-sig")
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            document, at = decoder.raw_decode(text, space.end())
            yield from document if isinstance(document, list) else [document]
    except RepeatedKey as error:
        raise InvalidRequest(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"it is not JSON, JSON Lines, .npz or from torch.save ({error})"
        ) from None


def _is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile as error:
        raise InvalidRequest(f"it is a damaged archive ({error})") from None


def _load_npz(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name] for name in _ARRAYS if name in archive}
    except Exception as error:  # What a damaged file raises depends on where the damage is.
        raise InvalidRequest(f"it is not an intact .npz of plain arrays ({error})") from None


def _load_torch(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise InvalidRequest("reading it needs torch; install the cpu extra") from None
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, "cpu", weights_only=True)
    except Exception:  # A damaged pickle can raise nearly anything.
        raise InvalidRequest(
            "it is damaged, or holds Python objects; save a dict of keys, values and lengths"
        ) from None


def _from_arrays(saved: Any) -> JaggedBatch:
    if not isinstance(saved, Mapping) or "keys" not in saved or "values" not in saved:
        raise InvalidRequest("it must hold `keys`, `values`, and `lengths` or `offsets`")
    keys = saved["keys"].tolist() if isinstance(saved["keys"], np.ndarray) else saved["keys"]
    return JaggedBatch(keys, saved["values"], saved.get("lengths"), offsets=saved.get("offsets"))
