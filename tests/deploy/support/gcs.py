"""A stand-in for Google Cloud Storage's XML API, as far as obstore uses it. It is not the real one.

As documented for that API, only `x-goog-if-generation-match: 0` makes a PUT conditional.
"""

import hashlib
import json
import re
import threading
import time
import uuid
from datetime import UTC, datetime
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.deploy.support.storage_proxy import HOST, Handler, LoopbackServer

_PAGE = 5  # Small, so that listings take several requests.


def gcs_variables(port):
    """With a key that needs no OAuth and names the endpoint, no client looks anywhere else."""
    key = dict.fromkeys(["client_email", "private_key", "private_key_id"], "test")
    key |= {"gcs_base_url": f"http://{HOST}:{port}", "disable_oauth": True}
    return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key), "NO_PROXY": HOST, "no_proxy": HOST}


class _Object(NamedTuple):
    content: bytes
    etag: str
    written: float


class FakeGcs(LoopbackServer):
    def __init__(self):
        self.objects, self.uploads, self.lock = {}, {}, threading.Lock()
        super().__init__(_Api)


class _Api(Handler):
    def answer(self, body):
        url = urlsplit(self.path)
        name = unquote(url.path).removeprefix("/models").removeprefix("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        with self.server.lock:
            if "list-type" in query:
                answer = self._list(query)
            elif "uploads" in query or "uploadId" in query:
                answer = self._upload(name, query, body)
            elif self.command == "PUT":
                answer = self._put(name, body)
            else:
                answer = self._get_or_delete(name)
        self.reply(*answer)

    def _put(self, name, content):
        objects = self.server.objects
        if self.headers.get("x-goog-if-generation-match") == "0" and name in objects:
            return (412,)
        objects[name] = _Object(content, f'"{hashlib.md5(content).hexdigest()}"', time.time())
        return 200, b"", {"etag": objects[name].etag}

    def _get_or_delete(self, name):
        if (found := self.server.objects.get(name)) is None:
            return (404,)
        if self.command == "DELETE":
            del self.server.objects[name]
            return (204,)
        headers = {"etag": found.etag, "last-modified": formatdate(found.written, usegmt=True)}
        if self.headers.get("If-None-Match") == found.etag:
            return 304, b"", headers
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            headers["content-range"] = f"bytes {span[1]}-{span[2]}/{len(found.content)}"
            return 206, found.content[int(span[1]) : int(span[2]) + 1], headers
        return 200, found.content, headers

    def _upload(self, name, query, body):
        uploads = self.server.uploads
        if "uploads" in query:
            uploads[upload := uuid.uuid4().hex] = {}
            return 200, _xml("InitiateMultipartUploadResult", _tags(UploadId=upload))
        if query["uploadId"] not in uploads:
            return (404,)
        if self.command == "PUT":
            uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b"", {"etag": query["partNumber"]}
        parts = uploads.pop(query["uploadId"])
        etag = self._put(name, b"".join(parts[number] for number in sorted(parts)))[2]["etag"]
        return 200, _xml("CompleteMultipartUploadResult", _tags(ETag=etag))

    def _list(self, query):
        prefix, objects = query.get("prefix", ""), self.server.objects
        pattern = re.escape(prefix) + ("[^/]*/?" if query.get("delimiter") else ".*")
        names = sorted({match[0] for name in objects if (match := re.match(pattern, name))})
        names = [name for name in names if name > query.get("continuation-token", "")]
        text = _tags(NextContinuationToken=names[_PAGE - 1]) if len(names) > _PAGE else ""
        for name in filter(objects.get, names[:_PAGE]):
            content, etag, written = objects[name]
            time_text = datetime.fromtimestamp(written, UTC).isoformat()
            text += _tags(
                Contents=_tags(Key=name, Size=len(content), LastModified=time_text, ETag=etag)
            )
        text += "".join(
            _tags(CommonPrefixes=_tags(Prefix=n)) for n in names[:_PAGE] if n[-1] == "/"
        )
        return 200, _xml("ListBucketResult", text)


def _tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def _xml(root, text):
    return f"<{root}>{text}</{root}>".encode()
