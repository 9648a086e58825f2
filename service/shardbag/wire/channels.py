"""The gRPC settings that shardbag depends on."""

import logging

import grpc

from shardbag.wire.addresses import Address
from shardbag.wire.security import Security

ROUTER_SERVICE = "shardbag.v1.Embeddings"
SHARD_SERVICE = "shardbag.v1.Shard"
ROUTER_STREAM = f"/{ROUTER_SERVICE}/LookupStream"
SHARD_STREAM = f"/{SHARD_SERVICE}/Stream"

MAX_MESSAGE_BYTES = 2**31 - 1
MAX_QUEUED_HEADER = "shardbag-max-queued-requests"
"""In a stream's response headers: the server's bound on the requests that it holds."""

Options = list[tuple[str, int | str]]

# Megabyte messages then cross in a few reads and frames, and never wait for a window update.
_BULK_TRANSFER: Options = [
    ("grpc.http2.max_frame_size", 2**24 - 1),
    ("grpc.http2.lookahead_bytes", 2**23),
    ("grpc.http2.bdp_probe", 0),
]


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False for two harmless errors of a process that has used grpc.aio on several event loops.

    gRPC wakes every loop through one socket, so all but one find it empty. And the last events of
    a closed channel may come after its loop has closed too.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_harmless = isinstance(error, BlockingIOError) or str(error) == "Event loop is closed"
    return not (is_harmless and "PollerCompletionQueue._handle_events" in str(record.msg))


logging.getLogger("asyncio").addFilter(_is_worth_logging)


def open_channel(address: Address, server_name: str, security: Security) -> grpc.aio.Channel:
    options: Options = [
        *_BULK_TRANSFER,
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # A shared subchannel would bring along an earlier channel's connection and backoff.
        ("grpc.use_local_subchannel_pool", 1),
        # With retries on, gRPC keeps what a stream has sent. Calls are retried a level up.
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.default_authority", str(Address(server_name, address.port))),
    ]
    target = f"{'ipv6' if ':' in address.host else 'ipv4'}:{address}"
    if (credentials := security.channel_credentials()) is None:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, credentials, options)


def server_options(max_request_bytes: int) -> Options:
    return [
        *_BULK_TRANSFER,
        # Otherwise a second server binds the same port, and takes half of the traffic.
        ("grpc.so_reuseport", 0),
        # gRPC's own refusal ends a whole stream and looks like overload, so ours must come first.
        ("grpc.max_receive_message_length", min(2 * max_request_bytes + 2**26, MAX_MESSAGE_BYTES)),
        # Frees the streams of callers whose machine has vanished.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ]
