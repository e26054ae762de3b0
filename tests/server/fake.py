"""The sockets of a stand-in server, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeServer:
    """A subclass's `get(path)` and `post(request)` each return a status and a text."""

    def __init__(self):
        self.keys, self.closing = set(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self.server.fake.get(self.path))

    def do_POST(self):
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self._send(*self.server.fake.post(request))

    def _send(self, status, text):
        self.server.fake.keys.add(self.headers["Authorization"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass
