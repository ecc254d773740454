"""Servers on loopback that cut their answers short, or fall silent."""

import socketserver
import threading
import time
from contextlib import contextmanager

import fsspec
import pytest

from lit_mm.errors import StorageError
from lit_mm.sources import storage
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from lit_mm.sources.storage import remote
from tests.sources.loopback import running, serving

BODY = b"".join(b'{"image": "%d.png", "caption": "Number %d."}\n' % (n, n) for n in range(10))
HALF = len(BODY) // 2
FRAMES = {
    "length": lambda part: b"Content-Length: %d\r\n\r\n%s" % (len(BODY), part),
    "chunks": lambda part: (
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(part), part) + b"0\r\n\r\n" * (part == BODY)
    ),
    "neither": lambda part: b"\r\n" + part,
}


@contextmanager
def cutting(frame, lengths, head_frame=None, silence=0):
    """Each GET of /a.jsonl sends as many bytes as the next of `lengths`, or all once they are used up."""
    ended = threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            method, path, _ = self.rfile.readline().split()
            while self.rfile.readline().strip():
                pass
            start = b"HTTP/1.1 %s\r\nConnection: close\r\n" % (b"200 OK" if path == b"/a.jsonl" else b"404 No")
            if method == b"HEAD" or path != b"/a.jsonl":
                self.wfile.write(start + FRAMES[head_frame or frame](b"").partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
                return
            length = lengths.pop(0) if lengths else len(BODY)
            self.wfile.write(start + FRAMES[frame](BODY[:length]))
            ended.wait(silence if length < len(BODY) else 0)

    with running(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as url:
        try:
            yield f"{url}/a.jsonl"
        finally:
            ended.set()


def read_whole(url):
    with storage.open_file(url) as file:
        return file.read()


@pytest.mark.parametrize("read", [storage.read_bytes, read_whole])
@pytest.mark.parametrize(("frame", "head_frame"), [*((frame, None) for frame in FRAMES), ("neither", "length")])
def test_a_body_that_is_cut_short_is_fetched_again(frame, head_frame, read):
    with cutting(frame, lengths := [HALF, HALF], head_frame) as url:
        assert read(url) == BODY and not lengths
        assert read(url) == BODY


@pytest.mark.parametrize("good", range(5))
def test_a_cut_is_seen_in_whichever_request_it_comes(good):
    with cutting("neither", [len(BODY)] * good + [HALF]) as url:
        assert storage.read_bytes(url) == BODY


@pytest.mark.filterwarnings("ignore:.*sends the whole file")
@pytest.mark.parametrize("cut", [5, 30])
def test_a_part_that_is_cut_short_is_fetched_again(cut):
    with cutting("neither", [cut], "length") as url:
        assert storage.read_bytes(url, (20, 20)) == BODY[20:40]


def test_a_cut_that_cannot_be_seen_does_not_outlast_the_servers_fault():
    with cutting("neither", lengths := [HALF] * 1000) as url:
        assert storage.read_bytes(url) == BODY[:HALF] and len(open_source(Source(url))[2]) == 5
        lengths.clear()
        assert storage.read_bytes(url) == BODY and len(open_source(Source(url))[2]) == 10


def test_a_body_that_is_always_cut_short_stops_the_run(monkeypatch):
    monkeypatch.setenv("LIT_MM_RETRY_SECONDS", "0.1")
    with cutting("neither", [HALF] * 1000, "length") as url, pytest.raises(StorageError, match=f"ends after {HALF}"):
        storage.read_bytes(url)


def test_a_body_that_stalls_times_out_and_is_fetched_again(monkeypatch):
    monkeypatch.setattr(remote, "_LEAST_SILENCE", 0.2)
    monkeypatch.setenv("LIT_MM_RETRY_SECONDS", "1")
    start = time.monotonic()
    with cutting("length", [HALF], silence=60) as url:
        assert storage.read_bytes(url) == BODY
    with cutting("length", [HALF] * 1000, silence=60) as url, pytest.raises(StorageError, match="Timeout"):
        storage.read_bytes(url)
    assert time.monotonic() - start < 20


def test_a_bug_inside_a_remote_call_is_raised_at_once():
    calls = []

    class Buggy(fsspec.AbstractFileSystem):
        def info(self, path):
            calls.append(path)
            return len(None)

    fsspec.register_implementation("buggy", Buggy, clobber=True)
    with pytest.raises(TypeError, match="NoneType"):
        storage.read_bytes("buggy://bucket/a.png")
    assert len(calls) == 1


def test_a_redirect_to_a_local_file_is_neither_followed_nor_tried_again(tmp_path):
    (tmp_path / "a.png").write_bytes(b"private")
    with serving(lambda *_: (302, b"", {"Location": (tmp_path / "a.png").as_uri()})) as url:
        with pytest.raises(StorageError, match="NonHttpUrlRedirect") as refusal:
            storage.read_bytes(f"{url}/a.png")
        assert "RETRY" not in str(refusal.value)
