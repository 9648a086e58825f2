"""A request that is known to be within the limits, with its route."""

from shardbag.cluster.served_model import ServedModel
from shardbag.cluster.served_version import ServedVersion
from shardbag.request.combine import combine
from shardbag.request.request import Request
from shardbag.routing.route import Route
from shardbag.routing.slices import SLICED_FROM_IDS, slices_of

_SPLIT_BYTES_PER_ID = 12


class AdmittedRequest(Request):
    """A request, with the version that will answer it, its route and the size of its answer.

    The route calls only the slots in `live`, if it can. Should a shard be gone or have dropped the
    version by the time that the request is sent, the fan-out routes it again.
    """

    __slots__ = ("live", "members", "reply_bytes", "route", "served", "slices", "version")

    def __init__(
        self,
        request: Request,
        served: ServedModel,
        version: ServedVersion,
        live: frozenset[int],
        route: Route,
    ) -> None:
        parts, size, options = request.parts, request.batch_size, request.options
        super().__init__(parts, size, options, request.is_variable, request.inverse)
        self.id_kinds, self.unknown_in_copies = request.id_kinds, request.unknown_in_copies
        self.served, self.version, self.live, self.route = served, version, live, route
        self.reply_bytes = route.reply_bytes(request)
        self.members = 1
        """How many callers' requests were joined to make it."""
        self.slices = slices_of(request, route) if self.num_ids > SLICED_FROM_IDS else None

    @property
    def split_bytes(self) -> int:
        """About what the shards' bags take while they are made and sent."""
        return _SPLIT_BYTES_PER_ID * (self.slices.most_ids if self.slices else self.num_ids)


def combine_admitted(requests: list[AdmittedRequest]) -> AdmittedRequest:
    """The last to be admitted has the newest version, which is right for all of them."""
    last = requests[-1]
    combined = AdmittedRequest(combine(requests), last.served, last.version, last.live, last.route)
    combined.members = len(requests)
    return combined
