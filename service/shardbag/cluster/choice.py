"""Which version a router should serve, as a function of what the shards hold."""

from collections.abc import Sequence

from shardbag.cluster.served_version import ServedVersion
from shardbag.v1.model_pb2 import Activation


def later(first: Activation, second: Activation) -> Activation:
    return max(first, second, key=lambda activation: (activation.epoch, activation.version))


def best_version(
    complete: Sequence[ServedVersion], current: ServedVersion | None, wanted: Activation
) -> ServedVersion | None:
    """A version that works is left only for a newer or a pinned version, or if it is withdrawn."""

    def rank(candidate: ServedVersion) -> tuple[bool, bool, bool, bool, int, bool]:
        version, is_pinned = candidate.model.version, wanted.is_pinned
        is_current_version = current is not None and version == current.model.version
        # Under a pin: the pinned version, else the current one, else one older than the pin.
        # Then the newest, and on a tie the current one.
        return (
            not candidate.is_withdrawn,
            is_pinned and version == wanted.version,
            is_pinned and is_current_version,
            is_pinned and version < wanted.version,
            version,
            candidate is current,
        )

    return max(complete, key=rank, default=current)
