"""An HTTP server on loopback, whose answers a test writes."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(answer, ranges=True):
    """Yields the server's URL. `answer(method, path)` gives a status, a body and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = answer(self.command, unquote(urlsplit(self.path).path))
            if ranges and status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                body = body[int(asked[1]) : int(asked[2]) + 1]
                status = 206 if body else 416
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield url


@contextmanager
def running(server):
    """Yields the server's URL while a thread serves it, and then closes it."""
    with server:
        server.handle_error = lambda *_: None  # A client may hang up once it has the headers.
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            thread.join()


def files_of(folder):
    """Answers as a file server does."""

    def answer(method, path):
        file = folder / path.lstrip("/")
        return (200, file.read_bytes(), {"ETag": file.stat().st_mtime_ns}) if file.is_file() else (404, b"", {})

    return answer
