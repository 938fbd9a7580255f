"""A loopback proxy that spoils the requests it is told to, in the ways that networks do."""

import http.client
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSALS = {
    "5xx": (500, "InternalError"),
    "throttling": (503, "SlowDown"),
    "rate limit": (429, "TooManyRequests"),
    "full store": (507, "XMinioStorageFull"),
}
STALL_SECONDS = 1.5


class Proxy(ThreadingHTTPServer):
    """`spoil(method, path)` gives None, a key of `REFUSALS`, or one of these:

    busy         Prefect's answer while another request writes to its SQLite
    reset        the connection breaks, and the request is not passed on
    lost reply   the request is carried out, and then the connection breaks
    cut reply    the same, after half of the reply
    stall        the request is carried out late, after its sender may have given up
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spoil = lambda method, path: None
        self.requests = Counter()
        """By method and path."""
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        with suppress(OSError):
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return self._break()
        self.server.requests[self.command, self.path] += 1
        fault = self.server.spoil(self.command, self.path)
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            data = f"<Error><Code>{code}</Code></Error>".encode()
            return self._answer(status, {"Content-Length": len(data), "Retry-After": 0}, data)
        if fault == "busy":
            data = b'{"exception_message":"Service Unavailable"}'
            return self._answer(503, {"Content-Length": len(data)}, data)
        if fault == "reset":
            return self._break()
        time.sleep(STALL_SECONDS if fault == "stall" else 0)
        headers = {name: each for name, each in self.headers.items() if name.lower() != "expect"}
        with closing(http.client.HTTPConnection(self.server.target)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            data = reply.read()
        if fault == "lost reply":
            return self._break()
        hop = ("transfer-encoding", "connection")
        headers = {name: each for name, each in reply.getheaders() if name.lower() not in hop}
        headers.setdefault("Content-Length", len(data))
        self._answer(
            reply.status, headers, data[: len(data) // 2 if fault == "cut reply" else None]
        )
        return self._break() if fault == "cut reply" else None

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def _break(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
