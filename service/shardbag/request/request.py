"""A lookup, whichever way it arrived, and the limits on its size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardbag.base.errors import InvalidRequest
from shardbag.request.batch import JaggedBatch
from shardbag.request.id_kinds import IdKinds
from shardbag.request.variable import InverseIndices

ReplyDtype = Literal["fp32", "fp16"]
Selector = tuple[str | None, int | None, int | None]
"""The model, version and base that a lookup names: its `options[:3]`."""


class Options(NamedTuple):
    """What a caller chooses about a lookup, apart from its ids."""

    model: str | None = None
    version: int | None = None
    base: int | None = None
    tables: tuple[str, ...] | None = None
    dtype: ReplyDtype = "fp32"
    allow_partial: bool = False
    unpooled: bool = False
    """Answer every output as a sequence. Only the router's explanations use it."""
    accepts_blocks: bool = False
    """On a router: the caller assembles the answer, so the shards' replies may be passed on."""
    copies: bytes | None = None
    """The content ids of the tables that the caller pools itself. If this is set at all, no other
    process uses its copies, so with `b""` every row comes from the shards."""
    is_padded: bool = False
    """This process has added empty bags for the keys that the caller left out."""


def check_selector(version: int | None, base: int | None) -> None:
    if version is not None and base is not None:
        raise InvalidRequest("give version, for exactly that one, or base, for its line; not both")


class Signature(NamedTuple):
    """What requests must share to take one route, and so to travel as one."""

    keys: tuple[tuple[str, ...], ...]
    weighted: tuple[bool | None, ...]
    """None for a part with no ids: on the wire, its no weights look like any other's."""
    options: Options
    groups: tuple[int, ...] | None
    """For a variable batch: a number for each part, shared by parts of one batch size."""


class Request:
    """Batches, each with weights or without, and each with one batch size for all its keys.

    Unless the request `is_variable`, that is the request's batch size. A variable one has
    `inverse` where its answer is to be expanded: in the client, or in the router's HTTP front.
    """

    __slots__ = (
        *("parts", "batch_size", "options", "is_variable", "inverse"),
        *("id_kinds", "unknown_in_copies", "wants_timings"),
        *("num_keys", "num_bags", "num_ids", "largest_batch"),
    )

    def __init__(
        self,
        parts: list[JaggedBatch],
        batch_size: int,
        options: Options,
        is_variable: bool = False,
        inverse: InverseIndices | None = None,
    ) -> None:
        self.parts, self.options = parts, options
        self.is_variable, self.inverse = is_variable, inverse
        self.id_kinds: IdKinds | None = None
        self.unknown_in_copies: Mapping[str, int] | None = None
        """By output: how many keys the caller did not find in its copies. Only for the metrics."""
        self.wants_timings = False
        """Not among the options, since it need not keep requests from being joined."""
        self.batch_size = self.largest_batch = batch_size
        self.num_keys = self.num_bags = self.num_ids = 0
        for part in parts:
            if part.batch_size != batch_size:
                if not is_variable:
                    raise InvalidRequest(
                        f"feature {part.keys[0]!r} has {part.batch_size} samples, "
                        f"but the request's batch size is {batch_size}"
                    )
                self.largest_batch = max(self.largest_batch, part.batch_size)
            self.num_keys += len(part.keys)
            self.num_bags += len(part.lengths)
            self.num_ids += len(part.values)

    def signature(self) -> Signature:
        keys, weighted, groups = [], [], None
        for part in self.parts:
            keys.append(part.keys)
            weighted.append(part.weights is not None if len(part.values) else None)
        if self.is_variable:
            numbers: dict[int, int] = {}
            groups = tuple(numbers.setdefault(part.batch_size, len(numbers)) for part in self.parts)
        return Signature(tuple(keys), tuple(weighted), self.options, groups)


@dataclass(frozen=True)
class Limits:
    """The largest request that is served. Each field is also a flag of the router."""

    max_request_bytes: int = 64 * 2**20
    max_reply_bytes: int = 256 * 2**20
    max_batch_size: int = 65_536
    max_keys: int = 4_096
    max_ids: int = 2**24

    def check_sizes(self, batch_size: int, num_keys: int, num_ids: int) -> None:
        check_limit(batch_size, self.max_batch_size, "samples", "--max-batch-size")
        check_limit(num_keys, self.max_keys, "keys", "--max-keys")
        check_limit(num_ids, self.max_ids, "ids", "--max-ids")

    def check_request_bytes(self, count: int) -> None:
        check_limit(count, self.max_request_bytes, "bytes", "--max-request-bytes")

    def check_reply_bytes(self, count: int) -> None:
        check_limit(count, self.max_reply_bytes, "bytes in its reply", "--max-reply-bytes")


def check_limit(count: int, limit: int, what: str, flag: str) -> None:
    if count > limit:
        raise InvalidRequest(f"the request has {count} {what}; the limit is {limit} ({flag})")
