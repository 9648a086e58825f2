"""The numbered records that say which version is pinned. The highest counts."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardbag.base.errors import InvalidModel
from shardbag.base.signed_json import (
    FORMAT,
    decode_signed,
    field_of,
    invalid_field,
    items_of,
    signed,
)
from shardbag.model.line import Line
from shardbag.model.model import UNDERSTOOD
from shardbag.store.backends.failures import skip_unusable
from shardbag.store.backends.interface import Files
from shardbag.store.manifest import VersionId as VersionId
from shardbag.store.manifest import decode_line, encode_line

_FOLDER = "activations"


class Activation(NamedTuple):
    """Which version should be served. Of two, the later has the greater (epoch, version)."""

    epoch: int
    version: int
    is_pinned: bool
    uid: str
    kept: tuple[str, ...] = ()
    """The uids of the lines whose newest versions are to be held as well."""

    @property
    def id(self) -> VersionId:
        return VersionId(self.version, self.uid)


@dataclass(frozen=True)
class ActivationRecord:
    """One entry of the `ActivationLog`. It holds the whole state, so only the latest is read.

    `number` rises with every record, and `epoch` only with every `shardbag activate`. With no
    version `pinned`, the newest is served. The defaults stand for a directory with no record.
    """

    number: int = 0
    epoch: int = 0
    pinned: int | None = None
    retired: tuple[int, ...] = ()
    """Versions that a prune is removing. It says so here first, so that nobody pins one."""
    pinned_uid: str = ""
    """Empty in a record that an older release wrote."""
    kept: tuple[str, ...] = ()
    """The uids of the lines that `shardbag keep` has marked."""
    pinned_line: Line | None = None
    """With the numbers after the pinned version too, whose manifests may be pruned."""


class ActivationLog:
    """The files in `activations/`, numbered without gaps and never changed once written.

    Only one writer can create each number, which puts racing activations and prunes in order.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._last_seen = 0

    def latest(self) -> ActivationRecord:
        number = self._last_seen
        if not number or not self._files.exists(_name(number)):
            names = self._files.entries(_FOLDER)
            matches = (re.fullmatch(r"([1-9][0-9]*)\.json", name) for name in names)
            number = max((int(match[1]) for match in matches if match), default=0)
        # Numbers have no gaps, so a poll need not list them all.
        while number and self._files.exists(_name(number + 1)):
            number += 1
        self._last_seen = number
        return self._read(number) if number else ActivationRecord()

    def append(self, record: ActivationRecord) -> bool:
        """False if another writer took its number: look again, and decide again."""
        fields: dict[str, object]
        fields = {"epoch": record.epoch, "pinned": record.pinned, "retired": record.retired}
        if record.pinned_uid:
            fields["pinned_uid"] = record.pinned_uid
        if record.kept:
            fields["kept"] = record.kept
        if record.pinned_line:
            fields["pinned_line"] = encode_line(record.pinned_line)
        # The uid tells two writers' records apart, even if they decided the same.
        content = signed({"format": FORMAT, "requires": [], "uid": uuid.uuid4().hex} | fields)
        return self._files.create(_name(record.number), content)

    def replaced_within(
        self, seconds: float, latest: ActivationRecord
    ) -> Iterator[ActivationRecord]:
        """The records before `latest` that were still in effect that long ago, or since."""
        for number in range(latest.number - 1, 0, -1):
            with skip_unusable():
                if self._files.age(_name(number + 1)) >= seconds:
                    return
                yield self._read(number)

    def _read(self, number: int) -> ActivationRecord:
        text = self._files.read(_name(number))
        try:
            return decode_record(number, text)
        except InvalidModel as error:
            raise InvalidModel(
                f"cannot use {self._files.describe(_name(number))}: {error}; "
                "restore or remove it, then run `shardbag activate`"
            ) from None


def decode_record(number: int, text: bytes) -> ActivationRecord:
    fields = {"pinned_uid": "", "kept": []} | decode_signed(text, UNDERSTOOD)
    epoch, pinned = field_of(fields, "epoch", int), field_of(fields, "pinned", (int, type(None)))
    if epoch < 0:
        raise invalid_field("epoch")
    if pinned is not None and pinned < 1:
        raise invalid_field("pinned")
    retired, kept = items_of(fields, "retired", int), items_of(fields, "kept", str)
    uid = field_of(fields, "pinned_uid", str)
    line = decode_line(fields["pinned_line"]) if "pinned_line" in fields else None
    return ActivationRecord(number, epoch, pinned, retired, uid, kept, line)


def _name(number: int) -> str:
    return f"{_FOLDER}/{number}.json"
