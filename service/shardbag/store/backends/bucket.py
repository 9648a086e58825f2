"""A model directory in S3, or in any store that speaks its API and honours `If-None-Match`."""

import mmap
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from shardbag.base.errors import InvalidModel
from shardbag.store.backends.local import ABANDONED_SECONDS
from shardbag.store.backends.row_cache import RowCache
from shardbag.store.blocks import ChecksumBlock, check_size
from shardbag.store.manifest import DATA_FOLDER, MANIFEST, Manifest

_DRAFTS = "drafts"
_DOWNLOAD_TRIES = 3
_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000  # S3 takes 10,000.


class BucketFiles:
    """`Files` under an s3:// prefix. A version appears when its manifest, written last, does."""

    def __init__(self, url: str, cache_dir: str | Path | None) -> None:
        self._url = url.rstrip("/")
        self._cache = RowCache(cache_dir)
        bucket, _, prefix = self._url.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise InvalidModel(f"{url} names no bucket; the form is s3://BUCKET/PATH")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        if endpoint and not re.fullmatch(r"https?://[\w\[][\w.:/\[\]-]*", endpoint):
            raise InvalidModel(f"the S3 endpoint must be an http:// or https:// URL: {endpoint!r}")
        with self.explained("open", ""):
            self.store = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(minutes=2),
                },
                retry_config={"max_retries": 6, "retry_timeout": timedelta(minutes=3)},
            )

    @property
    def name(self) -> str:
        return self._url.rpartition("/")[2]

    def describe(self, name: str = "") -> str:
        return f"{self._url}/{name}" if name else self._url

    def entries(self, folder: str = "") -> list[str]:
        with self.explained("list", folder):
            found = self.store.list_with_delimiter(folder or None)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    def folders(self) -> list[str]:
        with self.explained("list", ""):
            found = self.store.list_with_delimiter()["common_prefixes"]
        return [path.rpartition("/")[2] for path in found]

    def stamp(self) -> None:
        return None

    def exists(self, name: str = "") -> bool:
        if not name:
            return bool(self.entries())
        with self.explained("read", name), suppress(FileNotFoundError):
            self.store.head(name)
            return True
        return False

    def size(self, name: str) -> int:
        with self.explained("read", name):
            return self.store.head(name)["size"]

    def read(self, name: str, block: ChecksumBlock | None = None) -> bytes:
        with self.explained("read", name):
            if block is None:
                return bytes(self.store.get(name).bytes())
            return bytes(self.store.get_range(name, start=block.start, end=block.stop))

    def map(self, manifest: Manifest, blocks: Sequence[ChecksumBlock]) -> mmap.mmap:
        name, path = manifest.data_path, self.describe(manifest.data_path)
        check_size(manifest, self.size(name), path)

        def fetch(block: ChecksumBlock) -> bytes:
            # obstore retries what fails. This retries what arrives damaged.
            for _ in range(_DOWNLOAD_TRIES - 1):
                if block.matches(data := self.read(name, block)):
                    return data
            block.check(data := self.read(name, block), path)
            return data

        return self._cache.map(manifest, blocks, fetch)

    def create(self, name: str, content: bytes) -> bool:
        with self.explained("write", name), suppress(AlreadyExistsError):
            self.store.put(name, content, mode="create")
            return True
        # It may be our own: a PUT whose answer was lost is sent again.
        return self.exists(name) and self.read(name) == content

    @contextmanager
    def draft(self, uid: str, floor: int, size: int) -> Iterator["BucketDraft"]:
        marker = f"{_DRAFTS}/{floor}-{uid}"
        self.create(marker, uid.encode())
        try:
            yield BucketDraft(self, marker, size)
        finally:
            # A marker that stays behind only delays pruning, and so must not fail a commit.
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

    @contextmanager
    def explained(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            message = f"cannot {action} {self.describe(name)}: {_cause(error):.600}"
            raise InvalidModel(message) from error

    def _drafts(self) -> dict[str, int]:
        """The uid and floor of each writer at work. Removes the markers of killed ones."""
        # The store's own clock is the judge, as ours may be wrong.
        with self.explained("write", _DRAFTS):
            self.store.put(f"{_DRAFTS}/clock", b"now")
            now = self.store.head(f"{_DRAFTS}/clock")["last_modified"]
            markers = self.store.list_with_delimiter(_DRAFTS)["objects"]
        drafts = {}
        for marker in markers:
            if match := re.search(r"/([0-9]+)-(\w+)$", marker["path"]):
                if (now - marker["last_modified"]).total_seconds() > ABANDONED_SECONDS:
                    self._remove(_DRAFTS + match[0])
                else:
                    drafts[match[2]] = int(match[1])
        return drafts

    def _remove(self, name: str) -> None:
        with self.explained("remove", name), suppress(FileNotFoundError):
            self.store.delete(name)


class BucketDraft:
    """A `Draft` in a bucket, which is committed by creating its manifest.

    The number is not known until then, and an object cannot be renamed. So the rows go to the
    data folder, where they need no number.
    """

    in_data_folder = True

    def __init__(self, files: BucketFiles, marker: str, size: int) -> None:
        self._files = files
        self._marker = marker
        self._part_bytes = max(_PART_BYTES, size // _MAX_PARTS)

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        name = f"{DATA_FOLDER}/{name}"
        writer = obstore.open_writer(
            self._files.store, name, buffer_size=self._part_bytes, max_concurrency=4
        )
        # Not closed after an error, as closing would complete the upload.
        for chunk in chunks:
            with self._files.explained("write", name):
                writer.write(bytes(chunk))
        with self._files.explained("write", name):
            writer.close()

    def commit(self, version: int, manifest: bytes) -> bool:
        if not self._files.exists(self._marker):
            raise InvalidModel(
                f"writing to {self._files.describe()} took so long that a prune took it for "
                "abandoned; nothing was added"
            )
        return self._files.create(f"{version}/{MANIFEST}", manifest)


def _cause(error: Exception) -> str:
    """The store's own words if it gave any, else obstore's without the dump of its internals."""
    text = " ".join(str(error).partition("\n\nDebug source")[0].split())
    answer = re.search(r"<Code>(.*?)</Code> ?<Message>(.*?)</Message>", text)
    return f"{answer[2]} ({answer[1]})" if answer else text
