"""Recorded lookups, read from `torch.save` files and cut into requests."""

import gzip
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardbag.base.errors import InvalidRequest
from shardbag.base.jagged import take_runs
from shardbag.loadgen.workload import Arrays, Feature, RequestArrays, by_weighting

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Trace:
    """One large batch. `offsets` is feature-major, and `features * samples + 1` long."""

    indices: NDArray[np.int64]
    offsets: NDArray[np.int64]
    weights: NDArray[np.float32] | None = None
    num_features: int | None = None
    """Only some files record it."""


def read_trace(indices: Path, offsets: Path | None = None, weights: Path | None = None) -> Trace:
    """Read one tensor a file. Without `offsets`, `indices` holds (indices, offsets[, lengths])."""
    saved = _load(indices)
    scores = None if weights is None else _floats(_load(weights), weights)
    if offsets is not None:
        return Trace(_integers(saved, indices), _integers(_load(offsets), offsets), scores)
    if not isinstance(saved, tuple | list) or len(saved) not in (2, 3):
        raise InvalidRequest(
            f"{indices} does not hold a tuple (indices, offsets, lengths); "
            "if it holds the indices alone, name the offsets' file too"
        )
    ids, starts, *lengths = (_integers(tensor, indices) for tensor in saved)
    if lengths and not np.array_equal(lengths[0], np.diff(starts)):
        raise InvalidRequest(f"the lengths in {indices} disagree with its offsets")
    num_features = saved[2].shape[0] if lengths and saved[2].ndim == 2 else None
    return Trace(ids, starts, scores, num_features)


def replay(trace: Trace, features: Sequence[Feature], batch_size: int) -> list[RequestArrays]:
    """Cut the trace into requests, in order. Samples that do not fill a last one are left out."""
    samples = _check_layout(trace, len(features))
    _check_contents(trace, features, samples)
    if samples < batch_size:
        raise InvalidRequest(
            f"the trace has {samples} samples, fewer than a batch of {batch_size}; "
            "use a smaller batch size"
        )
    starts = trace.offsets[:-1].reshape(len(features), samples)
    lengths = np.diff(trace.offsets).astype(np.int32).reshape(len(features), samples)

    def cut(group: list[int]) -> list[Arrays]:
        keys = tuple(features[at].name for at in group)
        weights = trace.weights if features[group[0]].weighted else None
        cuts = []
        for first in range(0, samples - batch_size + 1, batch_size):
            bags = lengths[group, first : first + batch_size]
            runs = starts[group, first], bags.sum(axis=1)
            scores = None if weights is None else take_runs(weights, *runs)
            cuts.append(Arrays(keys, take_runs(trace.indices, *runs), bags.ravel(), scores))
        return cuts

    return list(zip(*map(cut, by_weighting(features)), strict=True))


def _check_layout(trace: Trace, num_features: int) -> int:
    """Return the number of samples."""
    bags = len(trace.offsets) - 1
    if trace.num_features not in (None, num_features):
        raise InvalidRequest(
            f"the trace has {trace.num_features} features, but the model has {num_features}"
        )
    if bags < 1 or num_features < 1 or bags % num_features:
        raise InvalidRequest(
            f"the trace has {len(trace.offsets)} offsets, but a model with {num_features} "
            f"features needs {num_features} x samples + 1"
        )
    offsets = trace.offsets
    if offsets[0] != 0 or offsets[-1] != len(trace.indices) or (offsets[1:] < offsets[:-1]).any():
        raise InvalidRequest(
            f"the trace's offsets must go from 0 to its {len(trace.indices)} indices, "
            "and never fall"
        )
    return bags // num_features


def _check_contents(trace: Trace, features: Sequence[Feature], samples: int) -> None:
    weighted = [feature.name for feature in features if feature.weighted]
    if trace.weights is None:
        if weighted:
            raise InvalidRequest(f"feature {weighted[0]!r} takes weights, and the trace has none")
    elif not weighted:
        raise InvalidRequest("the trace has weights, but no feature of the model takes them")
    elif len(trace.weights) != len(trace.indices):
        raise InvalidRequest(
            f"the trace has {len(trace.weights)} weights for {len(trace.indices)} indices"
        )
    by_feature = np.split(trace.indices, trace.offsets[samples:-1:samples])
    longest_bags = np.diff(trace.offsets).reshape(len(features), samples).max(axis=1)
    for feature, ids, longest in zip(features, by_feature, longest_bags, strict=True):
        if feature.longest_bag is not None and longest > feature.longest_bag:
            raise InvalidRequest(
                f"the trace gives feature {feature.name!r} a bag of {longest} ids, "
                f"but it has weights for {feature.longest_bag} positions"
            )
        if not feature.takes_any_id and len(outside := ids[(ids < 0) | (ids >= feature.rows)]):
            raise InvalidRequest(
                f"the trace gives feature {feature.name!r} the id {outside[0]}, "
                f"but its table has {feature.rows} rows"
            )


def _load(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise InvalidRequest("replaying a trace needs torch; install the cpu extra") from None
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    try:
        if content.startswith(_GZIP_MAGIC):
            content = gzip.decompress(content)
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # What a damaged file raises depends on where the damage is.
        raise InvalidRequest(
            f"{path} is not a complete torch.save file of plain tensors ({type(error).__name__})"
        ) from None


def _integers(saved: Any, path: Path) -> NDArray[np.int64]:
    return _flat(saved, path, "integers", "iu").astype(np.int64, copy=False)


def _floats(saved: Any, path: Path) -> NDArray[np.float32]:
    weights = _flat(saved, path, "floats", "f").astype(np.float32, copy=False)
    if not np.isfinite(weights).all():
        raise InvalidRequest(f"{path} holds a weight that is not finite")
    return weights


def _flat(saved: Any, path: Path, wanted: str, kinds: str) -> NDArray[Any]:
    import torch

    found = type(saved).__name__
    if isinstance(saved, torch.Tensor):
        found = str(saved.dtype)
        # NumPy has no bfloat16.
        dense = (saved.float() if saved.is_floating_point() else saved).detach().to_dense()
        array: NDArray[Any] = dense.numpy().ravel()
        if array.dtype.kind in kinds:
            return array
    raise InvalidRequest(f"{path} holds {found} where a tensor of {wanted} belongs")
