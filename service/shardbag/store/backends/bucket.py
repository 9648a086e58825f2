"""A model directory in S3, Google Cloud Storage or Azure Blob Storage."""

import mmap
import re
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import obstore
from obstore.exceptions import AlreadyExistsError, NotModifiedError

from shardbag.base.errors import InvalidModel
from shardbag.store.backends.bucket_client import FAILURES, BucketClient, Store, may_pass
from shardbag.store.backends.failures import StoreUnavailable
from shardbag.store.backends.local import ABANDONED_SECONDS
from shardbag.store.backends.retries import polling
from shardbag.store.backends.row_cache import RowCache
from shardbag.store.blocks import ChecksumBlock, check_size
from shardbag.store.manifest import DATA_FOLDER, MANIFEST, Manifest

_DRAFTS = "drafts"
_CLOCK = f"{_DRAFTS}/clock"
_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000  # S3 and GCS take 10,000.


class BucketFiles:
    """`Files` under a bucket's URL. A version appears when its manifest, written last, does."""

    def __init__(self, url: str, cache_dir: str | Path | None) -> None:
        self._url = url.rstrip("/")
        self._cache = RowCache(cache_dir)
        self.client = BucketClient(self._url)
        self.store = self.client.store
        self._refuses_overwrites = False
        """Whether the store has been seen to refuse to create an object that exists."""

    @property
    def name(self) -> str:
        return self._url.rpartition("/")[2]

    def describe(self, name: str = "") -> str:
        return f"{self._url}/{name}" if name else self._url

    def entries(self, folder: str = "") -> list[str]:
        found = self.client.run("list", folder, lambda s: s.list_with_delimiter(folder or None))
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def folders(self) -> list[str]:
        found = self.client.run("list", "", lambda store: store.list_with_delimiter())
        return [path.rpartition("/")[2] for path in found["common_prefixes"]]

    def stamp(self) -> None:
        return None

    def exists(self, name: str = "") -> bool:
        def head(store: Store) -> bool:
            with suppress(FileNotFoundError):
                return bool(store.head(name))
            return False

        return self.client.run("read", name, head) if name else bool(self.entries())

    def size(self, name: str) -> int:
        return self.client.run("read", name, lambda store: store.head(name))["size"]

    def age(self, name: str) -> float:
        found = self.client.run("read", name, lambda store: store.head(name))
        return time.time() - found["last_modified"].timestamp()

    def is_network_volume(self) -> bool:
        return False

    def read(self, name: str, block: ChecksumBlock | None = None) -> bytes:
        def get(store: Store) -> bytes:
            if block is None:
                return bytes(store.get(name).bytes())
            return bytes(store.get_range(name, start=block.start, end=block.stop))

        return self.client.run("read", name, get)

    def read_if_changed(self, name: str, tag: Hashable) -> tuple[Hashable, bytes | None] | None:
        def get(store: Store) -> tuple[Hashable, bytes | None] | None:
            try:
                found = store.get(name, options={"if_none_match": str(tag)} if tag else None)
            except NotModifiedError:
                return tag, None
            except FileNotFoundError:
                return None
            return found.meta["e_tag"], bytes(found.bytes())

        return self.client.run("read", name, get)

    def map(self, manifest: Manifest, blocks: Sequence[ChecksumBlock]) -> mmap.mmap:
        name = manifest.data_path
        check_size(manifest, self.size(name), self.describe(name))
        return self._cache.map(manifest, blocks, partial(self.read, name), self.describe(name))

    def create(self, name: str, content: bytes) -> bool:
        if not self._refuses_overwrites:
            self._check_conditional_writes(_CLOCK, b"now")
        is_in_doubt = False

        def put(store: Store) -> bool:
            nonlocal is_in_doubt
            was_in_doubt, is_in_doubt = is_in_doubt, True
            try:
                store.put(name, content, mode="create")
            except FAILURES as error:
                # Whatever the error, the store may have taken it and only the reply was lost.
                with suppress(FileNotFoundError):
                    return bytes(store.get(name).bytes()) == content
                # A request that was not refused outright may yet arrive.
                is_in_doubt = was_in_doubt or may_pass(error)
                raise
            return True

        try:
            return self.client.run("write", name, put)
        except InvalidModel as error:
            if not is_in_doubt:
                raise
            raise StoreUnavailable(
                "the outcome is unknown, so check with `shardbag inspect` before you try again: "
                f"{error}"
            ) from error

    def _check_conditional_writes(self, name: str, content: bytes) -> None:
        """Creates an object twice. The second time must fail."""
        for _ in range(2):
            if not self._put_if_absent(name, content):
                self._refuses_overwrites = True
                return
        raise InvalidModel(
            f"cannot write to {self._url}: the store ignores If-None-Match on a PUT, so two "
            "writers could take one version number and lose an update; for Google Cloud Storage, "
            "use a gs:// URL"
        )

    def _put_if_absent(self, name: str, content: bytes) -> bool:
        def put(store: Store) -> bool:
            try:
                store.put(name, content, mode="create")
            except AlreadyExistsError:
                # S3 also answers so to a write that met another, and then there may be no object.
                with suppress(FileNotFoundError):
                    store.head(name)
                    return False
                raise
            return True

        return self.client.run("write", name, put)

    @contextmanager
    def draft(self, uid: str, floor: int, size: int) -> Iterator["BucketDraft"]:
        marker = f"{_DRAFTS}/{floor}-{uid}"
        # A marker that stays behind only delays pruning, and so must not fail a commit.
        try:
            self._check_conditional_writes(marker, uid.encode())
            yield BucketDraft(self, marker, size)
        except BaseException:
            with suppress(InvalidModel), polling():
                self._remove(marker)
            raise
        with suppress(InvalidModel):
            self._remove(marker)

    def floors(self) -> list[int]:
        return list(self._drafts().values())

    def remove_version(self, version: int) -> None:
        # The manifest goes last, so that the next prune finishes what a killed one began.
        for name in sorted(self.entries(str(version)), key=lambda name: name == MANIFEST):
            self._remove(f"{version}/{name}")

    def finished_data(self) -> list[str]:
        names = self.entries(DATA_FOLDER)
        at_work = self._drafts()
        return [name for name in names if not any(uid in name for uid in at_work)]

    def remove_data(self, names: Collection[str]) -> None:
        for name in names:
            self._remove(f"{DATA_FOLDER}/{name}")

    def _drafts(self) -> dict[str, int]:
        """The uid and floor of each writer at work. Removes the markers of killed ones."""
        # The store's own clock is the judge, as ours may be wrong.
        self.client.run("write", _CLOCK, lambda store: store.put(_CLOCK, b"now"))
        now = self.client.run("read", _CLOCK, lambda store: store.head(_CLOCK))["last_modified"]
        markers = self.client.run("list", _DRAFTS, lambda s: s.list_with_delimiter(_DRAFTS))[
            "objects"
        ]
        drafts = {}
        for marker in markers:
            if match := re.search(r"/([0-9]+)-(\w+)$", marker["path"]):
                if (now - marker["last_modified"]).total_seconds() > ABANDONED_SECONDS:
                    self._remove(_DRAFTS + match[0])
                else:
                    drafts[match[2]] = int(match[1])
        return drafts

    def _remove(self, name: str) -> None:
        def delete(store: Store) -> None:
            with suppress(FileNotFoundError):
                store.delete(name)

        self.client.run("remove", name, delete)


class BucketDraft:
    """A `Draft` in a bucket, which is committed by creating its manifest.

    The number is not known until then, and an object cannot be renamed. So the rows go to the
    data folder, where they need no number.
    """

    in_data_folder = True

    def __init__(self, files: BucketFiles, marker: str, size: int) -> None:
        self._files = files
        self._marker = marker
        self._size = size

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        name, client = f"{DATA_FOLDER}/{name}", self._files.client
        if self._size <= _PART_BYTES:
            content = b"".join(map(bytes, chunks))
            client.run("write", name, lambda store: store.put(name, content, use_multipart=False))
            return
        part_bytes = max(_PART_BYTES, self._size // _MAX_PARTS)
        writer = obstore.open_writer(
            client.upload_store, name, buffer_size=part_bytes, max_concurrency=4
        )
        # Not closed after an error, as closing would complete the upload.
        for chunk in chunks:
            with client.explained("write", name):
                writer.write(bytes(chunk))
        try:
            with client.explained("write", name):
                writer.close()
        except InvalidModel:
            # An upload whose last reply was lost is complete, and cannot be completed again.
            with polling():
                if not self._files.exists(name) or self._files.size(name) != self._size:
                    raise

    def commit(self, version: int, manifest: bytes) -> bool:
        if not self._files.exists(self._marker):
            raise InvalidModel(
                f"writing to {self._files.describe()} took so long that a prune took it for "
                "abandoned; nothing was added"
            )
        return self._files.create(f"{version}/{MANIFEST}", manifest)
