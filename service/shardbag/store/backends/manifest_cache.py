"""Reads manifests, and downloads and decodes none again that this process still has."""

import hashlib
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from shardbag.base.errors import InvalidModel
from shardbag.model.schema import Schema
from shardbag.store.backends.failures import StoreUnavailable
from shardbag.store.backends.interface import Files
from shardbag.store.manifest import MANIFEST, Manifest, VersionId, decode_manifest

_RECENT = 4


class UnusableManifest(InvalidModel):
    """A manifest is there, but is damaged, misplaced, or of a later release."""


class _Entry(NamedTuple):
    tag: Hashable
    digest: bytes
    manifest: weakref.ref[Manifest]


class _Recent:
    """The last few manifests that were used, by the digest of their text."""

    def __init__(self) -> None:
        self._by_digest: dict[bytes, Manifest] = {}

    def get(self, digest: bytes) -> Manifest | None:
        return self._by_digest.get(digest)

    def add(self, digest: bytes, manifest: Manifest) -> None:
        # Replaced whole, so that threads need no lock.
        others = [pair for pair in self._by_digest.items() if pair[0] != digest]
        self._by_digest = dict([*others[1 - _RECENT :], (digest, manifest)])


# Each `publish_update` opens its directory anew, and reads the same full version.
_recent_anywhere = _Recent()


class ManifestCache:
    """One directory's manifests. But for the last few, it keeps only those that others hold.

    So its memory follows the versions in use, however many there have been.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._entries: dict[int, _Entry] = {}
        self._recent = _Recent()
        self._sweep_at = 64

    def known(self, version: VersionId) -> Manifest | None:
        """Makes no request: a uid names one content for good."""
        manifest = (entry := self._entries.get(version.number)) and entry.manifest()
        return manifest if manifest and manifest.uid == version.uid else None

    def read(self, version: int, may_be_short: bool = True) -> Manifest | None:
        """What is under this number now, or None. It makes one request, which is conditional."""
        name, entry = f"{version}/{MANIFEST}", self._entries.get(version)
        manifest = entry.manifest() if entry else None
        found = self._files.read_if_changed(name, entry.tag if entry and manifest else None)
        if found is None:
            self._entries.pop(version, None)
            return None
        tag, text = found
        digest = entry.digest if entry and text is None else hashlib.sha256(text or b"").digest()
        if not (entry and manifest and digest == entry.digest):
            manifest = _recent_anywhere.get(digest) or self._decode(name, text or b"", may_be_short)
        if manifest.version != version:
            raise UnusableManifest(
                f"{self._files.describe(name)} is that of version {manifest.version}: "
                "a version's folder cannot be renamed, or copied to another number"
            )
        self._remember(_Entry(tag, digest, weakref.ref(manifest)), manifest)
        return manifest

    def missing(self, version: int) -> InvalidModel:
        return InvalidModel(
            f"cannot read {self._files.describe(f'{version}/{MANIFEST}')}: "
            f"version {version} was pruned or deleted, or has not been copied in"
        )

    def _decode(self, name: str, text: bytes, may_be_short: bool) -> Manifest:
        try:
            return decode_manifest(text, self._schema_of) if may_be_short else decode_manifest(text)
        except StoreUnavailable:
            raise
        except InvalidModel as error:
            raise UnusableManifest(f"cannot use {self._files.describe(name)}: {error}") from None

    def _schema_of(self, source: VersionId) -> Schema:
        if (full := self.known(source) or self.read(source.number, may_be_short=False)) is None:
            raise self.missing(source.number)
        if full.uid != source.uid or full.parent is not None:
            raise InvalidModel(
                f"it has the tables of version {source.number}, but {self._files.describe()} "
                "holds another version under that number"
            )
        if entry := self._entries.get(source.number):
            self._recent.add(entry.digest, full)
        return full.schema

    def _remember(self, entry: _Entry, manifest: Manifest) -> None:
        self._entries[manifest.version] = entry
        self._recent.add(entry.digest, manifest)
        if manifest.tables_from is None:  # A short update is valid only beside its full version.
            _recent_anywhere.add(entry.digest, manifest)
        if len(self._entries) > self._sweep_at:
            entries = self._entries.copy()
            self._entries = {number: each for number, each in entries.items() if each.manifest()}
            self._sweep_at = 2 * len(self._entries) + 64
