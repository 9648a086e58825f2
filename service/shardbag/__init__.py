"""Serves the embedding tables of TorchRec models from many processes and machines."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardbag.base.errors import (
        DeadlineExceeded,
        Error,
        InvalidModel,
        InvalidRequest,
        NotFound,
        Overloaded,
        Unauthenticated,
        Unavailable,
    )
    from shardbag.client.async_client import AsyncClient
    from shardbag.client.sync_client import Client
    from shardbag.model.keys import hash_strings
    from shardbag.request.batch import JaggedBatch
    from shardbag.request.pooled import Pooled
    from shardbag.store.arrays.full import publish
    from shardbag.store.arrays.update import publish_update
    from shardbag.transport.security import Tls

__version__ = "0.2.0"

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceeded",
    "Error",
    "InvalidModel",
    "InvalidRequest",
    "JaggedBatch",
    "NotFound",
    "Overloaded",
    "Pooled",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "hash_strings",
    "publish",
    "publish_update",
]

# Everything else is an error class.
_MODULES = {
    "AsyncClient": "client.async_client",
    "Client": "client.sync_client",
    "JaggedBatch": "request.batch",
    "Pooled": "request.pooled",
    "Tls": "transport.security",
    "hash_strings": "model.keys",
    "publish": "store.arrays.full",
    "publish_update": "store.arrays.update",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that a trainer that only publishes does not load gRPC."""
    if name not in __all__:
        raise AttributeError(f"module 'shardbag' has no attribute {name!r}")
    module = import_module(f"shardbag.{_MODULES.get(name, 'base.errors')}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
