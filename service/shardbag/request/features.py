"""Every form in which a caller may give features, turned into a `Request`."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Protocol, get_args

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import Integers
from shardbag.base.numbers import as_count, as_integers, as_strings, as_weights, flat_rows
from shardbag.model.keys import hash_strings
from shardbag.request.batch import JaggedBatch
from shardbag.request.id_kinds import IdKinds
from shardbag.request.request import Options, ReplyDtype, Request, check_selector


class KeyedJaggedTensor(Protocol):
    """What is read of TorchRec's class, which need not be installed."""

    def keys(self) -> list[str]: ...
    def values(self) -> Any: ...
    def lengths(self) -> Any: ...
    def weights_or_none(self) -> Any: ...
    def stride(self) -> int: ...
    def stride_per_key(self) -> list[int]: ...
    def variable_stride_per_key(self) -> bool: ...
    def inverse_indices_or_none(self) -> Any: ...


BagsByFeature = Mapping[str, Any]
Batch = JaggedBatch | KeyedJaggedTensor
Features = BagsByFeature | Batch | Sequence[Batch]
_Texts = dict[str, Sequence[str] | None]
"""For each feature that has ids: their strings, or None if they are integers."""


def make_request(
    features: Features,
    weights: BagsByFeature | None,
    batch_size: int | None,
    options: Options,
    inverse_indices: BagsByFeature | None = None,
) -> Request:
    is_plain = weights is None and inverse_indices is None and batch_size is None
    if is_plain and isinstance(features, JaggedBatch) and features.batch_size_per_key is None:
        return Request(features._by_batch_size(), features.batch_size, options)
    texts: _Texts = {}
    batches = _as_batches(features, weights, inverse_indices, texts)

    # A batch with no keys and no samples says nothing about the batch size.
    sizes = [batch.batch_size for batch in batches if batch.keys or batch.batch_size]
    inverse = {key: row for b in batches for key, row in (b.inverse_indices or {}).items()}
    is_variable = any(batch.batch_size_per_key for batch in batches)
    if is_variable:
        sizes = [len(row) for row in inverse.values()] or [max(sizes)]
    size = (sizes or [0])[0] if batch_size is None else as_count(batch_size, "batch_size")
    parts = [part for batch in batches for part in batch._by_batch_size()]
    request = Request(parts, size, options, is_variable, inverse if is_variable else None)
    if others := set(sizes) - {size}:
        raise InvalidRequest(f"the batch size is {size}, but a batch has {min(others)} samples")
    if texts:
        strings = {name: each for name, each in texts.items() if each is not None}
        request.id_kinds = IdKinds(
            frozenset(strings), frozenset(texts).difference(strings), strings
        )
    return request


def _as_batches(
    features: Features,
    weights: BagsByFeature | None,
    inverse_indices: BagsByFeature | None,
    texts: _Texts,
) -> list[JaggedBatch]:
    """For a dict, it fills in `texts`."""
    if isinstance(features, Mapping):
        return _from_bags(features, {} if weights is None else weights, inverse_indices, texts)
    if weights is not None or inverse_indices is not None:
        name = "inverse_indices" if weights is None else "weights"
        raise InvalidRequest(f"`{name}` goes with a dict of features; a batch carries its own")
    return list(map(_as_batch, features if isinstance(features, list | tuple) else [features]))


def make_options(
    model: Any,
    version: Any = None,
    base: Any = None,
    tables: Any = None,
    dtype: Any = "fp32",
    allow_partial: Any = False,
) -> Options:
    check_selector(version, base)
    if model is not None and not isinstance(model, str):
        raise InvalidRequest(f"model must be a name, not {model!r:.80}")
    if tables is not None and not (
        isinstance(tables, list | tuple) and all(isinstance(name, str) for name in tables)
    ):
        raise InvalidRequest(f"tables must be a list of table names, not {tables!r:.80}")
    if dtype not in get_args(ReplyDtype):
        raise InvalidRequest(f"dtype must be 'fp32' or 'fp16', not {dtype!r:.80}")
    if not isinstance(allow_partial, bool):
        raise InvalidRequest(f"allow_partial must be true or false, not {allow_partial!r:.80}")
    return Options(
        model or None,
        None if version is None else as_count(version, "version"),
        None if base is None else as_count(base, "base"),
        None if tables is None else tuple(dict.fromkeys(tables)),
        dtype,
        allow_partial,
    )


def _as_batch(given: Any) -> JaggedBatch:
    if isinstance(given, JaggedBatch):
        return given
    if not hasattr(given, "weights_or_none") or not hasattr(given, "keys"):
        raise InvalidRequest(
            "features must be a dict of bags, a JaggedBatch, a KeyedJaggedTensor "
            f"or a list of batches, not {type(given).__name__}"
        )
    kjt: KeyedJaggedTensor = given
    if not kjt.keys():
        return JaggedBatch([], [], [], batch_size=kjt.stride())
    inverse = None
    if (by_key := kjt.inverse_indices_or_none()) is not None:
        wanted = set(kjt.keys())
        inverse = {key: row for key, row in zip(*by_key, strict=False) if key in wanted}
    is_variable = inverse is not None or kjt.variable_stride_per_key()
    return JaggedBatch(
        kjt.keys(),
        kjt.values(),
        kjt.lengths(),
        weights=kjt.weights_or_none(),
        batch_size=None if is_variable else kjt.stride(),
        batch_size_per_key=kjt.stride_per_key() if is_variable else None,
        inverse_indices=inverse,
    )


def _from_bags(
    features: BagsByFeature, weights: BagsByFeature, inverse: BagsByFeature | None, texts: _Texts
) -> list[JaggedBatch]:
    for what, given in (
        ("weights", weights),
        ("inverse_indices", {} if inverse is None else inverse),
    ):
        if not isinstance(given, Mapping):
            raise InvalidRequest(f"{what} must map feature names to lists, not be {given!r:.80}")
        for name in given:
            if name not in features:
                raise InvalidRequest(f"there are {what} for feature {name!r}, but no ids")
    unweighted = [name for name in features if name not in weights]
    weighted = [name for name in features if name in weights]
    return [
        _join(keys, features, weights, inverse, texts) for keys in (unweighted, weighted) if keys
    ]


def _join(
    keys: list[str],
    features: BagsByFeature,
    weights: BagsByFeature,
    inverse: BagsByFeature | None,
    texts: _Texts,
) -> JaggedBatch:
    lengths: list[list[int]] = []
    ids, scores = [], []
    for key in keys:
        what = f"feature {key!r}"
        sizes, flat = _flatten(features[key], what)
        if lengths and len(sizes) != len(lengths[0]) and not inverse:
            raise InvalidRequest(
                f"{what} has {len(sizes)} samples, but feature {keys[0]!r} has {len(lengths[0])}"
            )
        lengths.append(sizes)
        strings = as_strings(flat)
        if len(flat):
            texts[key] = strings
        ids.append(_hashes(strings, what) if strings else as_integers(flat, what))
        if key in weights:
            weight_sizes, flat = _flatten(weights[key], f"the weights of {what}")
            _check_same_shape(what, sizes, weight_sizes)
            scores.append(as_weights(flat, f"the weights of {what}"))
    return JaggedBatch(
        keys,
        np.concatenate(ids),
        np.fromiter(chain.from_iterable(lengths), np.int64),
        weights=np.concatenate(scores) if scores else None,
        batch_size_per_key=list(map(len, lengths)) if inverse else None,
        inverse_indices={key: inverse[key] for key in keys if key in inverse} if inverse else None,
    )


def _hashes(strings: Sequence[str], what: str) -> Integers:
    try:
        return hash_strings(strings)
    except InvalidRequest as error:
        raise InvalidRequest(f"{what}: {error}") from None


def _flatten(bags: Any, what: str) -> tuple[list[int], Any]:
    """The length of each bag, and all their items."""
    if getattr(bags, "ndim", 0) == 2:
        flat = flat_rows(bags, what)
        return [bags.shape[1]] * bags.shape[0], flat
    if not _is_list(bags):
        raise InvalidRequest(
            f"{what} must be one list for each sample, like [[1, 2], []], not {bags!r:.80}"
        )
    if not set(map(type, bags)) <= {list, tuple}:
        for sample, bag in enumerate(bags):
            if not _is_list(bag):
                raise InvalidRequest(
                    f"{what} must be one list for each sample, like [[1, 2], []], "
                    f"but sample {sample} is {bag!r:.80}"
                )
    return list(map(len, bags)), list(chain.from_iterable(bags))


def _is_list(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) == 1


def _check_same_shape(what: str, ids: list[int], weights: list[int]) -> None:
    if len(ids) != len(weights):
        raise InvalidRequest(f"{what} has {len(ids)} bags of ids, but {len(weights)} of weights")
    if ids != weights:
        sample = int(np.argmax(np.not_equal(ids, weights)))
        raise InvalidRequest(
            f"{what}: sample {sample} has {ids[sample]} ids, but {weights[sample]} weights"
        )
