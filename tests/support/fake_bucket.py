"""One bucket behind the XML API that S3 and GCS share, served from threads of this process. Tests can make it fail."""

import hashlib
import itertools
import re
import threading
from dataclasses import dataclass
from email.message import Message
from html import escape, unescape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.endpoints import gs_settings, s3_settings

CHANGED_NS = 1_767_225_600_123_000_000
"""The time of every object, so that all writes fall within one second."""
_LISTED_TIME, _HEADER_TIME = "2026-01-01T00:00:00.123Z", "Thu, 01 Jan 2026 00:00:00 GMT"


@dataclass(frozen=True)
class Request:
    method: str
    bucket: str
    key: str
    query: dict
    headers: Message
    body: bytes


@dataclass(frozen=True)
class Stored:
    data: bytes
    generation: int

    @property
    def etag(self):
        return f'"{hashlib.md5(self.data).hexdigest()}"'


def error(status, code, detail=""):
    return status, {}, f"<Error><Code>{code}</Code><Message>{detail}</Message></Error>".encode()


class FakeBucket(ThreadingHTTPServer):
    """An answer is a status, headers, and a body: bytes, or an iterator of them if the headers give the length."""

    request_queue_size = 64

    def __init__(self, scheme):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme, self.uri, self.url = scheme, f"{scheme}://bucket", f"http://127.0.0.1:{self.server_port}"
        self.settings = (s3_settings if scheme == "s3" else gs_settings)(self.server_port)
        self.objects, self.requests, self.region = {}, [], "us-east-1"
        self.ignored_headers = ()
        self._faults, self._uploads = [], {}
        self._numbers, self._lock = itertools.count(1000), threading.RLock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up."""

    def store(self, key, data):
        self.objects[key] = Stored(data, next(self._numbers))
        return self.objects[key]

    def intercept(self, method, ending, answer, times=1):
        """Let `answer(request)` answer the next requests whose keys have this ending. It may call `serve`."""
        self._faults += [(method, ending, answer)] * times

    def recover(self):
        self._faults.clear()

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            fault = next((f for f in self._faults if f[0] == request.method and request.key.endswith(f[1])), None)
            if fault is not None:
                self._faults.remove(fault)
        return self.serve(request) if fault is None else fault[2](request)

    def serve(self, request):
        with self._lock:
            if request.bucket != "bucket":
                return error(404, "NoSuchBucket")
            if not request.key:
                return self._on_bucket(request)
            if request.query.keys() & {"uploads", "uploadId"}:
                return self._on_upload(request)
            if request.method == "PUT":
                return self._put(request)
            if request.key not in self.objects:
                return error(404, "NoSuchKey")
            if request.method == "DELETE":
                del self.objects[request.key]
                return 204, {}, b""
            return self._get(self.objects[request.key], request.headers["Range"])

    def _on_bucket(self, request):
        if request.method == "HEAD":
            return 403, {"x-amz-bucket-region": self.region}, b""
        if request.method == "POST":
            keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
            for key in keys:
                self.objects.pop(unescape(key), None)
            return _xml("DeleteResult", *(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys))
        prefix, after, entries = request.query.get("prefix", ""), request.query.get("start-after", ""), {}
        for key, stored in sorted(self.objects.items()):
            if not key.startswith(prefix) or key <= after:
                continue
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in request.query:
                entries[f"{first}/"] = f"<CommonPrefixes><Prefix>{escape(prefix + first)}/</Prefix></CommonPrefixes>"
            else:
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(stored.data)}</Size><ETag>{stored.etag}</ETag>"
                    f"<LastModified>{_LISTED_TIME}</LastModified></Contents>"
                )
        return _xml("ListBucketResult", *sorted(entries.values(), key=lambda entry: entry.startswith("<Common")))

    def _on_upload(self, request):
        if "uploads" in request.query:
            self._uploads[upload := str(next(self._numbers))] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if request.method == "PUT":
            self._uploads[request.query["uploadId"]][int(request.query["partNumber"])] = request.body
            return 200, {"ETag": '"part"'}, b""
        parts = self._uploads.pop(request.query["uploadId"])
        if request.method == "DELETE":
            return 204, {}, b""
        stored = self.store(request.key, b"".join(parts[number] for number in sorted(parts)))
        return _xml("CompleteMultipartUploadResult", f"<ETag>{stored.etag}</ETag>")

    def _put(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        headers = {name: value for name, value in headers.items() if name not in self.ignored_headers}
        old, data = self.objects.get(request.key), request.body
        now = {"if-match": old and old.etag, "x-goog-if-generation-match": str(old.generation if old else 0)}
        if (old and "if-none-match" in headers) or any(headers.get(name, now[name]) != now[name] for name in now):
            return error(412, "PreconditionFailed")
        if source := headers.get("x-amz-copy-source") or headers.get("x-goog-copy-source"):
            data = self.objects[unquote(source).partition("/")[2]].data
        return 200, self._describe(self.store(request.key, data)), b""

    def _get(self, stored, wanted):
        headers, size = self._describe(stored), len(stored.data)
        if wanted is None:
            return 200, headers, stored.data
        start, last = map(int, wanted.removeprefix("bytes=").split("-"))
        if start >= size:
            return error(416, "InvalidRange")
        data = stored.data[start : last + 1]
        return 206, headers | {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{size}"}, data

    def _describe(self, stored):
        generation = {"x-goog-generation": stored.generation} if self.scheme == "gs" else {}
        return {"ETag": stored.etag, "Last-Modified": _HEADER_TIME, **generation}


def _xml(root, *entries):
    return 200, {}, f"<{root}>{''.join(entries)}</{root}>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path[1:]).partition("/")
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        status, headers, body = self.server.answer(Request(self.command, bucket, key, query, self.headers, sent))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), **headers} if isinstance(body, bytes) else headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
