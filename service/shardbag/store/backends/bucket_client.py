"""Requests to object storage through obstore: its settings, retries, and errors."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import AzureStore, GCSStore, S3Store

from shardbag.base.errors import InvalidModel
from shardbag.store.backends.failures import StoreUnavailable
from shardbag.store.backends.retries import (
    LONGEST_PAUSE_SECONDS,
    RETRY_SECONDS,
    is_polling,
    retried,
)

T = TypeVar("T")
Store = S3Store | GCSStore | AzureStore

FAILURES = (BaseError, OSError, ValueError)
_REQUEST_SECONDS, _POLL_REQUEST_SECONDS = 120, 10
_QUICK_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=3)}
# A part of an upload can be sent again only by obstore. The count is never what ends this.
_UPLOAD_RETRIES = {
    "max_retries": 10_000,
    "retry_timeout": timedelta(seconds=RETRY_SECONDS),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=LONGEST_PAUSE_SECONDS),
        "base": 2,
    },
}
_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}


class _Service(NamedTuple):
    name: str
    open: Callable[..., Store]
    container: str
    endpoint_variables: tuple[str, ...]


_SERVICES = {
    "s3": _Service("S3", S3Store, "bucket", ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")),
    "gs": _Service("GCS", GCSStore, "bucket", ("GOOGLE_BASE_URL",)),
    "az": _Service("Azure", AzureStore, "container", ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")),
}
# The buckets that have answered this process. Silence from any other is likelier a wrong address.
_reached: set[tuple[str, str, str]] = set()


class BucketClient:
    """Runs requests under one URL. Names are relative to it, and failures are `InvalidModel`."""

    def __init__(self, url: str) -> None:
        scheme, _, path = url.partition(":")
        self._url, self._service = url, _SERVICES[scheme]
        self._bucket, _, self._prefix = path.removeprefix("//").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            kind = self._service.container
            raise InvalidModel(
                f"{scheme}://{path[2:]} names no {kind}; the form is {scheme}://{kind.upper()}/PATH"
            )
        endpoint = next(filter(None, map(os.environ.get, self._service.endpoint_variables)), "")
        if endpoint and not re.fullmatch(r"https?://[\w\[][\w.:/\[\]-]*", endpoint):
            raise InvalidModel(
                f"the {self._service.name} endpoint must be an http:// or https:// URL: "
                f"{endpoint!r}"
            )
        # A Google service account's file may name the endpoint too.
        self._allows_http = endpoint.startswith("http://") or scheme == "gs"
        self._address = scheme, endpoint, self._bucket
        self.store = self._open(_REQUEST_SECONDS, _QUICK_RETRIES)

    @cached_property
    def upload_store(self) -> Store:
        return self._open(_REQUEST_SECONDS, _UPLOAD_RETRIES)

    @cached_property
    def _poll_store(self) -> Store:
        return self._open(_POLL_REQUEST_SECONDS, _QUICK_RETRIES)

    def run(self, action: str, name: str, request: Callable[[Store], T]) -> T:
        """`request` is repeated after a failure that may pass, so that must be safe."""
        store = self._poll_store if is_polling.get() else self.store
        with self.explained(action, name):
            result = retried(lambda: request(store), self._is_worth_waiting_for)
        _reached.add(self._address)
        return result

    @contextmanager
    def explained(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            kind = StoreUnavailable if action != "open" and may_pass(error) else InvalidModel
            path = f"{self._url}/{name}" if name else self._url
            raise kind(f"cannot {action} {path}: {_cause(error):.600}") from error

    def _is_worth_waiting_for(self, error: Exception) -> bool:
        if _status(error):
            _reached.add(self._address)
        return may_pass(error) and self._address in _reached

    def _open(self, seconds: float, retries: dict[str, Any]) -> Store:
        options = {"allow_http": self._allows_http, "timeout": timedelta(seconds=seconds)}
        with self.explained("open", ""):
            return self._service.open(
                self._bucket,
                prefix=self._prefix or None,
                client_options=options,
                retry_config=retries,
            )


def may_pass(error: Exception) -> bool:
    """Whether the same request may succeed later: after no answer, a server error or a conflict."""
    if isinstance(error, AlreadyExistsError):  # Also for a write that met another in progress.
        return True
    if not isinstance(error, GenericError):
        return False
    status = _status(error)
    return status in _PASSING_STATUSES if status else "HTTP error" in str(error)


def _status(error: Exception) -> int | None:
    """obstore gives the HTTP status only in its message."""
    found = re.search(r"status code: ([0-9]{3})", str(error))
    return int(found[1]) if found else None


def _cause(error: Exception) -> str:
    """The store's own words if it gave any, else obstore's without the dump of its internals."""
    text = " ".join(str(error).partition("\n\nDebug source")[0].split())
    answer = re.search(r"<Code>(.*?)</Code> ?<Message>(.*?)</Message>", text)
    return f"{answer[2]} ({answer[1]})" if answer else text
