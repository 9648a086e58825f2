"""Which features' ids were written as strings, and which as integers. A tensor does not say."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from shardbag.base.errors import InvalidRequest
from shardbag.model.keys import hash_strings

_HASHED_KEY = re.compile(r"key with hash (0x[0-9a-f]{16})")


class IdKinds(NamedTuple):
    """The features that have ids of each kind. Only a table of that kind may be asked for them."""

    strings: frozenset[str]
    integers: frozenset[str]
    texts: Mapping[str, Sequence[str]] = {}
    """The strings of each feature, in the process that hashed them."""

    def name_string(self, error: InvalidRequest) -> None:
        """A server knows an unknown key only by its hash. This puts the string in its place."""
        if not (match := _HASHED_KEY.search(message := str(error))):
            return
        for texts in self.texts.values():
            for at in np.flatnonzero(hash_strings(texts).view(np.uint64) == int(match[1], 16)):
                error.args = (message.replace(match[0], f"key {str(texts[int(at)])!r:.200}", 1),)
                return


@contextmanager
def naming_strings(kinds: IdKinds | None) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        if kinds is not None:
            kinds.name_string(error)
        raise


def join_id_kinds(given: Iterable[IdKinds | None]) -> IdKinds | None:
    """For a batch. If one request has the wrong kind, the batch fails, and is sent in parts."""
    kinds = {each[:2] for each in given if each is not None}
    if not kinds:
        return None
    strings, integers = zip(*kinds, strict=True)
    return IdKinds(frozenset().union(*strings), frozenset().union(*integers))
