"""Every failure that shardbag reports on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The root of shardbag's errors. The message names the cause."""

    request_id: str | None = None
    """For a failed lookup, the id under which the router and the shards logged it."""


class InvalidRequest(Error):
    """The request is malformed, does not fit the model, or is past a limit."""


class NotFound(Error):
    """The model or version that the request names is not being served."""


class Overloaded(Error):
    """A queue is full. The request was not run, and may be sent again later."""


class Unavailable(Error):
    """The router, or a shard that the request needs, cannot be reached."""


class DeadlineExceeded(Error):
    """No answer came in time."""


class Unauthenticated(Error):
    """The server wants a token or a client certificate that the caller did not give."""


class InvalidModel(Error):
    """A config, checkpoint, plan or model directory cannot be used."""


@contextmanager
def error_prefix(where: str) -> Iterator[None]:
    """Start the message of any InvalidModel with the file or table that it is about."""
    try:
        yield
    except InvalidModel as error:
        raise InvalidModel(f"{where} {error}") from None
