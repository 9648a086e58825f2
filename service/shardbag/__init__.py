"""Serves the embedding tables of TorchRec models from many processes and machines."""

from shardbag.client.async_client import AsyncClient
from shardbag.client.sync_client import Client
from shardbag.core.batch import JaggedBatch
from shardbag.core.errors import (
    DeadlineExceeded,
    Error,
    InvalidRequest,
    NotFound,
    Overloaded,
    Unauthenticated,
    Unavailable,
)
from shardbag.core.pooled import Pooled
from shardbag.store.updates import publish_update
from shardbag.wire.security import Tls

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceeded",
    "Error",
    "InvalidRequest",
    "JaggedBatch",
    "NotFound",
    "Overloaded",
    "Pooled",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "publish_update",
]
