"""How a server process listens, and how much it takes on."""

from dataclasses import dataclass, field

from shardbag.transport.admission import DEFAULT_MAX_BYTES, DEFAULT_MAX_REQUESTS
from shardbag.transport.security import Security


@dataclass(frozen=True)
class Settings:
    """What routers and shards have in common: ports, credentials, queue limits and draining.

    A port of 0 takes a free one. On a signal to stop, the server reports that it is not ready,
    serves on for `drain_delay_seconds`, and then gives its requests `drain_seconds` to end.
    """

    host: str = "127.0.0.1"
    port: int = 0
    http_port: int = 0
    security: Security = field(default_factory=Security)
    max_queued_requests: int = DEFAULT_MAX_REQUESTS
    max_queued_bytes: int = DEFAULT_MAX_BYTES
    drain_delay_seconds: float = 0.0
    drain_seconds: float = 20.0
    slow_seconds: float = 1.0
    max_connections: int = 10_000
    """On each of the two ports."""
