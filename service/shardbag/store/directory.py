"""A model's numbered versions: finding them, and adding the next."""

import re
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from shardbag.core.errors import InvalidModel
from shardbag.core.schema import Schema
from shardbag.store.datafile import DataFileWriter, PackedRows
from shardbag.store.files import LocalFiles
from shardbag.store.manifest import Manifest, decode_manifest, encode_manifest

MANIFEST = "manifest.json"


class ModelDirectory:
    """Keeps nothing in memory, so each call sees what is there now."""

    def __init__(self, path: str | Path) -> None:
        self.files = LocalFiles(path)

    def __str__(self) -> str:
        return self.files.describe()

    def versions(self) -> list[int]:
        """The versions that have a manifest, oldest first."""
        return [number for number in self._numbers() if self.files.exists(f"{number}/{MANIFEST}")]

    def manifest(self, version: int) -> Manifest:
        manifest = self._read(version)
        first = self._first_readable() or manifest
        if manifest.model_id != first.model_id:
            raise InvalidModel(
                f"{self.files.describe(str(version))} belongs to another model "
                f"({manifest.name!r}, id {manifest.model_id}) than version {first.version} "
                f"({first.name!r}, id {first.model_id}); remove it, and import its checkpoint here"
            )
        return manifest

    def newest(self) -> Manifest:
        if versions := self.versions():
            return self.manifest(versions[-1])
        if not self.files.exists():
            raise InvalidModel(f"the model directory {self} does not exist")
        self._refuse_version_folder()
        raise InvalidModel(
            f"{self} is not a model directory: it holds no version, such as 1/{MANIFEST}; "
            "make one with `shardbag import`"
        )

    def publish(self, schema: Schema, rows: PackedRows) -> Manifest:
        """Add the next version, streaming its rows. On any failure, nothing is added.

        Writers may run at once: each gets a number of its own, in the order in which they finish.
        """
        self._refuse_version_folder()
        self._identity()  # Fail before the long write, not after it.
        uid = uuid.uuid4().hex
        file = f"rows-{uid}.safetensors"
        writer = DataFileWriter(file, schema)
        with self.files.draft(writer.size) as draft:
            draft.write(file, writer.stream(rows))
            while True:
                # The number comes first: if nobody takes it, the identity cannot have changed.
                version = max(self._numbers(), default=0) + 1
                model_id, name = self._identity()
                created = datetime.now(UTC).isoformat(timespec="seconds")
                manifest = Manifest(model_id, name, version, uid, created, schema, writer.written())
                draft.write(MANIFEST, [encode_manifest(manifest)])
                if draft.commit(str(version)):
                    return manifest

    def _numbers(self) -> list[int]:
        """Every number that is taken, also by a folder that is still being copied in."""
        return sorted(
            int(name) for name in self.files.entries() if re.fullmatch(r"[1-9][0-9]*", name)
        )

    def _read(self, version: int) -> Manifest:
        name = f"{version}/{MANIFEST}"
        text = self.files.read(name)
        try:
            manifest = decode_manifest(text)
        except InvalidModel as error:
            raise InvalidModel(f"cannot use {self.files.describe(name)}: {error}") from None
        if manifest.version != version:
            raise InvalidModel(
                f"{self.files.describe(name)} is that of version {manifest.version}: "
                "a version's folder cannot be renamed, or copied to another number"
            )
        return manifest

    def _first_readable(self) -> Manifest | None:
        """The oldest version says which model this is. Damage to it must not block later ones."""
        for version in self._numbers():
            with suppress(InvalidModel):
                return self._read(version)
        return None

    def _identity(self) -> tuple[str, str]:
        """The model id and name for a new version."""
        if first := self._first_readable():
            return first.model_id, first.name
        if versions := self.versions():
            # Raises why it is unreadable, unless another writer has only just added it.
            first = self._read(versions[0])
            return first.model_id, first.name
        return uuid.uuid4().hex, self.files.name

    def _refuse_version_folder(self) -> None:
        if self.files.name.isdigit() and self.files.exists(MANIFEST):
            raise InvalidModel(f"{self} is one version of a model; give the folder above it")
