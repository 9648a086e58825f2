"""Takes the keys that one collection reads out of a KeyedJaggedTensor, which may have more."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import are_lengths_of, offsets_of
from shardbag.base.numbers import as_integers
from shardbag.request.batch import JaggedBatch
from shardbag.torch.remote.module import to_numpy


class MissingFeature(InvalidRequest, KeyError):
    """A KeyError too, since that is what TorchRec raises."""

    __str__ = InvalidRequest.__str__


def is_kjt(value: Any) -> bool:
    """Without importing TorchRec, which a model that has a KeyedJaggedTensor has done."""
    module = sys.modules.get("torchrec.sparse.jagged_tensor")
    return module is not None and isinstance(value, module.KeyedJaggedTensor)


def as_kjt(features: Any) -> Any:
    """TorchRec's collections also take a TensorDict."""
    from torchrec import KeyedJaggedTensor
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt

    if not isinstance(kjt := maybe_td_to_kjt(features, None), KeyedJaggedTensor):
        raise InvalidRequest(f"features must be a KeyedJaggedTensor, not {type(features).__name__}")
    return kjt


def require_keys(given: Sequence[str], wanted: Sequence[str], what: str = "the input") -> None:
    if missing := set(wanted).difference(given):
        raise MissingFeature(f"{what} lacks feature {min(missing)!r}; it has {list(given)!s:.500}")


def select_keys(kjt: Any, wanted: Sequence[str], *, weighted: bool, expand: bool) -> JaggedBatch:
    """A copy, so the caller may reuse its tensors while a lookup is under way."""
    require_keys(all_keys := kjt.keys(), wanted)
    values = as_integers(to_numpy(kjt.values()), "values")
    lengths = as_integers(to_numpy(kjt.lengths()), "lengths")
    sizes = np.array(kjt.stride_per_key(), np.int64)
    weights = kjt.weights_or_none() if weighted else None
    if sizes.sum() != len(lengths) or not are_lengths_of(lengths, len(values)):
        raise InvalidRequest(
            f"the input's sizes disagree: its keys have {sizes.sum()} bags and {len(values)} ids, "
            f"and it has {len(lengths)} lengths, from {lengths.min(initial=0)} up, "
            f"that sum to {lengths.sum()}"
        )
    if weights is not None and weights.shape != values.shape:
        raise InvalidRequest(f"the input has {len(values)} ids but {weights.numel()} weights")

    wanted_set = set(wanted)
    is_kept = np.array([key in wanted_set for key in all_keys])
    keys = [key for key in all_keys if key in wanted_set]
    is_id_kept = is_kept.repeat(np.diff(offsets_of(lengths)[offsets_of(sizes)]))
    inverse = _inverse_indices(kjt, keys) if expand else None
    is_variable = inverse is not None or len(set(sizes[is_kept].tolist())) > 1
    return JaggedBatch(
        keys,
        values[is_id_kept],
        lengths[is_kept.repeat(sizes)],
        weights=None if weights is None else to_numpy(weights)[is_id_kept],
        batch_size_per_key=sizes[is_kept].tolist() if is_variable else None,
        inverse_indices=inverse,
    )


def _inverse_indices(kjt: Any, keys: list[str]) -> NDArray[Any] | None:
    if (inverse := kjt.inverse_indices_or_none()) is None or not inverse[1].numel():
        return None
    names, indices = inverse
    require_keys(names, keys, "inverse_indices")
    return to_numpy(indices)[[names.index(key) for key in keys]]
