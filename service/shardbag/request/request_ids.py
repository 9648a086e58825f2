"""The names under which lookups appear in logs and errors."""

import itertools
import os
import re
import secrets
from typing import Any

from shardbag.base.errors import InvalidRequest

_USABLE = re.compile(r"[!-~]{1,128}")
_counter = itertools.count(1)
_prefix = ""


def new_request_id() -> str:
    return f"{_prefix}-{next(_counter)}"


def as_request_id(given: Any) -> str:
    if not (isinstance(given, str) and given.isprintable() and len(given) <= 128):
        raise InvalidRequest("request_id must be printable text of at most 128 characters")
    return given


def first_usable_id(*given: str) -> str:
    """The first that is fit for logs and headers, or else a new one."""
    return next(filter(_USABLE.fullmatch, given), None) or new_request_id()


def _choose_prefix() -> None:
    """Each process has its own, so that forked workers do not repeat each other's ids."""
    global _prefix
    _prefix = secrets.token_hex(4)


_choose_prefix()
os.register_at_fork(after_in_child=_choose_prefix)
