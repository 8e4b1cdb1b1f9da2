"""A web server on the loopback interface, for the tests of fetching images."""

import contextlib
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        _, kind, value = self.path.split("/", 2)
        headers = {
            "to": {"Location": unquote(value), "Set-Cookie": "secret=1"},
            "gzip": {"Content-Encoding": "gzip"},
            "declared": {"Content-Length": value},
        }
        self.send_response({"to": 302, "missing": 404}.get(kind, 200))
        for name, text in headers.get(kind, {}).items():
            self.send_header(name, text)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if kind == "file":
                self.wfile.write(value.encode())
            elif kind in ("zeros", "gzip"):
                self.wfile.write((gzip.compress if kind == "gzip" else bytes)(bytes(int(value))))
            while kind == "drip" and not self.server.closing.wait(0.05):
                self.wfile.write(b"x")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server():
    """Serves /file/TEXT, /zeros/N, /gzip/N, /declared/N, /to/URL, /missing/ and /drip/. `seen` lists the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen, server.closing, server.host = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
