"""An HTTP proxy in front of a storage server, which notes requests and fails them on demand."""

import http.client
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

HOST = "127.0.0.1"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Request(NamedTuple):
    method: str
    target: str
    status: int
    downloaded: int

    @property
    def is_listing(self):
        return "list-type=" in self.target or "comp=list" in self.target


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free port for as long as it is used as a context manager."""

    request_queue_size = 128

    def __init__(self, handler):
        super().__init__((HOST, 0), handler)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    """Gives every method to `answer`, with the request's body."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def handle(self):
        with suppress(OSError):  # Tests kill the processes at either end.
            super().handle()

    def reply(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class StorageProxy(LoopbackServer):
    """`fault(method, target)` may give a status to answer with, "lose request" or "lose reply"."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.requests = []
        self.fault = lambda method, target: None
        self.down_until = 0.0
        super().__init__(_Forwarder)

    def go_down(self, seconds):
        """Every request gets a 503 for this long."""
        self.down_until = time.monotonic() + seconds

    def fail_once(self, method, part_of_target, fault, then=lambda: None):
        def once(asked, target):
            if asked != method or part_of_target not in target:
                return None
            self.fault = lambda method, target: None
            then()
            return fault

        self.fault = once

    def take_requests(self):
        taken, self.requests = self.requests, []
        return taken


class _Forwarder(Handler):
    def answer(self, body):
        proxy = self.server
        is_down = time.monotonic() < proxy.down_until
        fault = 503 if is_down else proxy.fault(self.command, self.path)
        if isinstance(fault, int):
            status, content, headers = fault, _SLOW_DOWN if fault == 503 else b"", {}
        elif fault == "lose request":
            status, content, headers = 0, b"", {}
        else:
            status, content, headers = self._forward(body)
        proxy.requests.append(Request(self.command, self.path, status, len(content)))
        if isinstance(fault, str):
            self._reset()
        else:
            self.reply(status, content, headers)

    def _forward(self, body):
        with closing(http.client.HTTPConnection(HOST, self.server.target_port)) as server:
            server.request(self.command, self.path, body or None, dict(self.headers))
            reply = server.getresponse()
            own = {name.lower(): value for name, value in reply.getheaders()}
            for name in "transfer-encoding", "connection":
                own.pop(name, None)
            return reply.status, reply.read(), own

    def _reset(self):
        """A reset, since obstore repeats a request by itself after an orderly close."""
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()
