"""How mounted volumes differ from a local disk."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardbag.base.errors import InvalidModel

MOUNTS = Path("/proc/self/mounts")
# FUSE covers Mountpoint, gcsfuse, BlobFuse and GlusterFS.
_NETWORK_TYPES = re.compile(r"nfs4?|cifs|smb3|ceph|lustre|gpfs|beegfs|wekafs|fuse(\..*)?")
# gcsfuse answers EMFILE to the rename of a folder that has more files than it may move.
_UNSUPPORTED = (errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE)


def is_network_mount(path: Path) -> bool:
    real, deepest, kind = Path(os.path.realpath(path)), 0, ""
    with suppress(OSError):
        for line in MOUNTS.read_bytes().splitlines():
            _, escaped, mounted, *_ = line.split(b" ")
            name = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
            point = Path(os.fsdecode(name))
            # Of two mounts at one point, the later hides the earlier.
            if real.is_relative_to(point) and len(point.parts) >= deepest:
                deepest, kind = len(point.parts), os.fsdecode(mounted)
    return bool(_NETWORK_TYPES.fullmatch(kind))


@contextmanager
def needing(lack: str, root: Path) -> Iterator[None]:
    """Names the `lack` of a file system that refuses the operation inside."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise InvalidModel(
            f"cannot write to the model directory {root}: its file system {lack} "
            f"({error.strerror}), as is usual for a mounted bucket or an SMB share. Shards can "
            "read such a mount, but writers need a disk, NFS, or the bucket's s3://, gs:// or "
            "az:// URL"
        ) from error
