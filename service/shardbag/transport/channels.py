"""The gRPC settings that shardbag depends on."""

ROUTER_SERVICE = "shardbag.v1.Embeddings"
SHARD_SERVICE = "shardbag.v1.Shard"
ROUTER_STREAM = f"/{ROUTER_SERVICE}/LookupStream"
SHARD_STREAM = f"/{SHARD_SERVICE}/Stream"

MAX_MESSAGE_BYTES = 2**31 - 1
MAX_QUEUED_HEADER = "shardbag-max-queued-requests"
"""In a stream's response headers: the server's bound on the requests that it holds."""
SLOW_LINK_HEADER = "shardbag-slow-link"
"""In a stream's request headers: asks for small frames and for heartbeats. A server that sends
them repeats it in its response headers."""

GrpcOptions = list[tuple[str, int | str]]

# Megabyte messages then cross in a few reads and frames, and never wait for a window update.
BULK_TRANSFER: GrpcOptions = [
    ("grpc.http2.max_frame_size", 2**24 - 1),
    ("grpc.http2.lookahead_bytes", 2**23),
    ("grpc.http2.bdp_probe", 0),
]


def server_options(max_request_bytes: int, max_connections: int) -> GrpcOptions:
    return [
        *BULK_TRANSFER,
        # Otherwise a second server binds the same port, and takes half of the traffic.
        ("grpc.so_reuseport", 0),
        # gRPC's own refusal ends a whole stream and looks like overload, so ours must come first.
        ("grpc.max_receive_message_length", min(2 * max_request_bytes + 2**26, MAX_MESSAGE_BYTES)),
        ("grpc.max_allowed_incoming_connections", max_connections),
        # A connection that never speaks would hold its place for two minutes.
        ("grpc.server_handshake_timeout_ms", 20_000),
        # Frees the streams of callers whose machine has vanished.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        # TCP's acknowledgement is enough for that. An AsyncClient whose loop is at rest sends no
        # other, and should keep its connection.
        ("grpc.http2.ping_timeout_ms", 3_600_000),
        # Otherwise a stock client's keepalives between calls get it `too_many_pings`.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ]
