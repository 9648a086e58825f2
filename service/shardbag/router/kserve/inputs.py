"""Named input tensors as a lookup."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.model.keys import hash_strings
from shardbag.request.batch import JaggedBatch
from shardbag.request.id_kinds import IdKinds
from shardbag.request.request import Limits, Options, Request, check_limit
from shardbag.router.kserve.tensors import InputTensor

_ID_TYPES = ("INT64", "INT32", "UINT64", "BYTES")
# "bags" is the input that is named as its feature is.
_TYPES = {"bags": _ID_TYPES, "values": _ID_TYPES, "lengths": ("INT32",), "weights": ("FP32",)}


class _Feature(NamedTuple):
    name: str
    ids: InputTensor
    lengths: InputTensor | None
    weights: InputTensor | None

    @property
    def batch_size(self) -> int:
        return (self.lengths or self.ids).shape[0]


def check_input_count(count: int, limits: Limits) -> None:
    """Before a loop over what may be millions. A feature has three inputs at most."""
    limits.check_sizes(0, -(-count // 3), 0)


def request_of(inputs: list[InputTensor], options: Options, limits: Limits) -> Request:
    """Its arrays are copies, so the message need not be kept."""
    by_feature: dict[str, dict[str, InputTensor]] = defaultdict(dict)
    for tensor in inputs:
        name, role = _role_of(tensor)
        if by_feature[name].setdefault(role, tensor) is not tensor:
            raise tensor.refusal("is given twice")
    features = [_feature_of(name, tensors) for name, tensors in by_feature.items()]
    size = features[0].batch_size if features else 0
    limits.check_sizes(size, len(features), sum([feature.ids.size for feature in features]))
    # Shape [batch, 0] takes no bytes to send, yet each of its bags needs a length here.
    unsent = 4 * size * sum([feature.ids.shape[1:] == (0,) for feature in features])
    check_limit(unsent, limits.max_request_bytes, "bytes of lengths", "--max-request-bytes")
    for feature in features:
        if feature.batch_size != size:
            raise InvalidRequest(
                f"feature {feature.name!r:.200} has {feature.batch_size} samples, "
                f"but feature {features[0].name!r:.200} has {size}"
            )

    texts: dict[str, list[str]] = {}
    plain = [feature for feature in features if feature.weights is None]
    weighted = [feature for feature in features if feature.weights is not None]
    parts = [_join(group, size, texts) for group in (plain, weighted) if group]
    request = Request(parts, size, options)
    # As in any tensor, 64-bit ids may be the hashes of strings. 32-bit ones cannot be.
    narrow = [each.name for each in features if each.ids.datatype == "INT32" and each.ids.size]
    if texts or narrow:
        request.id_kinds = IdKinds(frozenset(texts), frozenset(narrow), texts)
    return request


def _role_of(tensor: InputTensor) -> tuple[str, str]:
    """A feature's own name may end as a role does, so the rank and the type decide too."""
    name, dot, role = tensor.name.rpartition(".")
    if len(tensor.shape) == 2 and (role, tensor.datatype) != ("weights", "FP32"):
        name, role = tensor.name, "bags"
    elif not dot or role not in ("values", "lengths", "weights"):
        raise tensor.refusal(
            f"has shape {list(tensor.shape)}; give FEATURE as [batch, n], "
            "or FEATURE.values and FEATURE.lengths, and perhaps FEATURE.weights"
        )
    if tensor.datatype not in _TYPES[role]:
        raise tensor.refusal(f"is {tensor.datatype!r:.80}, but must be {' or '.join(_TYPES[role])}")
    return name, role


def _feature_of(name: str, tensors: dict[str, InputTensor]) -> _Feature:
    weights = tensors.get("weights")
    if tensors.keys() - {"weights"} not in ({"bags"}, {"values", "lengths"}):
        given = " and ".join(f"{tensor.name!r:.200}" for tensor in tensors.values())
        raise InvalidRequest(
            f"feature {name!r:.200} has {given}, but needs either .values and .lengths, "
            "or one input of shape [batch, n]"
        )
    ids = tensors.get("bags") or tensors["values"]
    if weights is not None and weights.shape not in (ids.shape, (ids.size,)):
        raise weights.refusal(
            f"has shape {list(weights.shape)}, but its ids have {list(ids.shape)}"
        )
    return _Feature(name, ids, tensors.get("lengths"), weights)


def _join(features: list[_Feature], size: int, texts: dict[str, list[str]]) -> JaggedBatch:
    """It adds the features that have strings to `texts`."""
    lengths = np.empty((len(features), size), np.int32)
    for row, (_, ids, given, _) in zip(lengths, features, strict=True):
        # An empty batch may state any n.
        row[:] = given.reader(given) if given else ids.shape[1] if size else 0
    # Once the features are joined, one that had too few ids would take its neighbour's.
    for feature, total in zip(features, lengths.sum(1, np.int64).tolist(), strict=True):
        if total != feature.ids.size:
            raise InvalidRequest(
                f"feature {feature.name!r:.200}: the lengths sum to {total}, "
                f"but there are {feature.ids.size} ids"
            )
    weights = [each.weights.reader(each.weights) for each in features if each.weights]
    return JaggedBatch(
        [feature.name for feature in features],
        np.concatenate([_ids_of(feature, texts) for feature in features]),
        lengths.ravel(),
        weights=np.concatenate(weights) if weights else None,
        batch_size=size,
    )


def _ids_of(feature: _Feature, texts: dict[str, list[str]]) -> NDArray[Any]:
    items = feature.ids.reader(feature.ids)
    if not isinstance(items, list):
        # An id is its 64 bits. Joined with signed ones, unsigned ones would become floats.
        return items.view(np.int64) if feature.ids.datatype == "UINT64" else items
    if items:
        texts[feature.name] = items
    try:
        return hash_strings(items)
    except InvalidRequest as error:
        raise InvalidRequest(f"feature {feature.name!r:.200}: {error}") from None
