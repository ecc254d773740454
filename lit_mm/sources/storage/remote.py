"""Object stores through fsspec: a client per process, time-outs, retries, and a bounded cache on local disk."""

import io
import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import IO, Any, TypeVar

import tenacity

import lit_mm.sources.storage.reach as reach
from lit_mm.errors import BadFile, ConfigError, StorageError, warn
from lit_mm.runtime.cache import Store, cache_key
from lit_mm.runtime.validation import environment_number
from lit_mm.sources.storage.local import record_remote_request
from lit_mm.sources.storage.ranges import Span, open_ranges
from lit_mm.sources.storage.reach import HTTP, redact

T = TypeVar("T")
_GONE, _REFUSED, _TRY_LATER = (404, 410, 416), (401, 403, 407), (408, 425, 429)
"""HTTP statuses. 416 answers a range that a file has lost by shrinking. Those from 500 up are tried again too."""
_STAMPED = ("type", "size", "ETag", "etag", "mtime", "created", "Last-Modified", "blob_id")
_CACHE_VERSION = 2
_LEAST_SILENCE = 5
"""The seconds for which an HTTP server may send nothing, however soon retries are to end."""
BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, NotImplementedError, MemoryError, Warning)
"""Errors that no server causes, and that waiting does not cure."""


class _ServerFault(StorageError):
    """A failure that may pass, and so is tried again."""


class _Refused(StorageError):
    """The server wants other credentials."""


def refuse_passwords(text: str) -> None:
    if redact(text) != text:
        raise ConfigError("a URL holds a password, which would reach logs and checkpoints. Pass it in the environment.")


@lru_cache(maxsize=64)
def _client(origin: str, pid: int) -> Any:
    """`pid` is in the key because a client's sockets and event loop do not survive a fork."""
    import fsspec

    if HTTP.match(origin):
        from lit_mm.sources.storage.web import session  # aiohttp is slow to import.

        silent_seconds = max(_LEAST_SILENCE, min(30, environment_number("LIT_MM_RETRY_SECONDS", 120) / 4))
        return fsspec.filesystem("http", get_client=partial(session, silent_seconds))
    options: dict[str, Any] = {}
    if origin.startswith(("s3://", "s3a://")):
        timeouts = {"connect_timeout": 5, "read_timeout": 30, "retries": {"max_attempts": 1}}
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"config_kwargs": {**timeouts, **configured}, "use_listings_cache": False}
    try:
        return fsspec.core.url_to_fs(origin, **options)[0]
    except (ImportError, ValueError) as error:
        hint = "Install s3fs." if origin.startswith("s3") else "Install the fsspec package for this protocol."
        raise ConfigError(redact(f"cannot open {origin}: {error}. {hint}")) from None


def _call(url: str, action: Callable[[Any, str], T]) -> T:
    """Run `action(client, path)`, again and again for LIT_MM_RETRY_SECONDS while the server fails."""
    record_remote_request()
    reach.check(url)
    server, is_private = reach.server_of(url)
    if is_private:  # A record that spells such a server is refused when it is indexed, so the user has named this one.
        reach.named_servers.add(server)
    if on_the_web := HTTP.match(url):
        client, path = _client(on_the_web[0], os.getpid()), url
    else:
        client = _client(url if "::" in url else server, os.getpid())
        path = client._strip_protocol(url.partition("::")[0])
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_ServerFault),
        wait=tenacity.wait_exponential(multiplier=0.25, max=4),
        stop=tenacity.stop_before_delay(environment_number("LIT_MM_RETRY_SECONDS", 120)),
        reraise=True,
    )
    return retrying(_call_once, url, partial(action, client, path))


def _call_once(url: str, action: Callable[[], T]) -> T:
    try:
        return action()
    except FileNotFoundError as error:
        # fsspec's HTTP client calls a file missing whatever went wrong, and keeps the real fault as the cause.
        if error.__cause__ is None or not HTTP.search(url):
            raise
        fault = error.__cause__
    except Exception as error:  # Each fsspec backend has error types of its own.
        fault = error
    if isinstance(fault, BUGS):
        raise fault
    if isinstance(fault, BadFile):  # A private address.
        raise BadFile(f"{redact(url)} is not read: {fault}")
    status = getattr(fault, "status", None)
    if status in _GONE or isinstance(fault, FileNotFoundError):
        raise FileNotFoundError(url)
    failure = redact(f"cannot read {url}: {type(fault).__name__}: {' '.join(str(fault).split())}.")
    if status in _REFUSED or isinstance(fault, PermissionError) or "Credentials" in type(fault).__name__:
        raise _Refused(f"{failure} Check the credentials.")
    is_bad_url = isinstance(fault, ValueError) or "Redirect" in type(fault).__name__
    if is_bad_url or (status in range(400, 500) and status not in _TRY_LATER):
        raise StorageError(failure)
    raise _ServerFault(f"{failure} LIT_MM_RETRY_SECONDS sets how long to keep trying.")


def _described(client: Any, path: str) -> dict[str, Any]:
    info = client.info(path)
    if HTTP.match(path) and info["size"] is None:
        from lit_mm.sources.storage.web import measured

        return info | measured(client, path)
    return info


def _info(url: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        return _call(url, _described)
    return {}


def kind(url: str) -> str | None:
    return _info(url).get("type")


def size(url: str) -> int:
    return _info(url).get("size") or 0


def stamp(url: str) -> str:
    return _stamp_of(_info(url))


def _stamp_of(info: dict[str, Any]) -> str:
    return ":".join(str(info[key]) for key in _STAMPED if key in info)


def entries(url: str) -> list[tuple[str, bool]]:
    """Name and is-a-folder for each thing in a folder."""

    def listed(client: Any, path: str) -> list[tuple[str, bool]]:
        found = [(item["name"].rstrip("/"), item["type"] == "directory") for item in client.ls(path, detail=True)]
        return [(posixpath.basename(name), nested) for name, nested in found if name != path.rstrip("/")]

    forbidden = [_Refused] if HTTP.match(url) else []  # Web servers often serve files, and forbid their listing.
    with suppress(FileNotFoundError, *forbidden):
        return _call(url, listed)
    return []


def matches(pattern: str) -> list[str]:
    with suppress(FileNotFoundError):
        return _call(pattern, lambda client, path: [client.unstrip_protocol(name) for name in client.glob(path)])
    return []


def open_file(url: str) -> IO[bytes]:
    info = _info(url)
    if info.get("type") != "file":
        raise FileNotFoundError(url)
    if info.get("size") is None or not info.get("partial", True):
        return io.BytesIO(_fetch(url, None, info.get("size")))
    return open_ranges(partial(_fetch, url), info["size"])


def _fetch(url: str, span: Span | None, size: int | None = None) -> bytes:
    """A span of a file, or all of a file that is to have `size` bytes. An answer that is cut short is tried again."""
    start, end = (span[0], span[0] + span[1]) if span else (None, None)

    def download(client: Any, path: str) -> bytes:
        data = client.cat_file(path, start=start, end=end)
        if span and len(data) > span[1]:
            warn(f"the server of {url} sends the whole file when asked for a part, which is slow. Download the file.")
            data = data[start:end]
        offset, length = span or (0, size or 0)
        # The file itself may end there, as when it has been replaced.
        if len(data) < length and offset + len(data) < (_described(client, path)["size"] or 0):
            raise EOFError(f"the answer ends after {len(data):,} of {length:,} bytes")
        return data

    return _call(url, download)


def read_bytes(
    url: str, span: Span | None, version: str | None = None, check: Callable[[], None] = lambda: None
) -> bytes:
    """Read through the disk cache. The file's stamp is in the key, so a replaced file is never served stale.

    A caller that knows the stamp passes it as `version`, with a `check` that raises if the file no longer has it.
    """
    store = Store("remote", int(environment_number("LIT_MM_REMOTE_CACHE_GB", 10) * 2**30))
    info = {} if version else _info(url)
    key = cache_key(_CACHE_VERSION, url, span, version or _stamp_of(info)) if store.limit > 0 else None
    stored = store.read(key) if key else None
    data = _fetch(url, span, info.get("size")) if stored is None else stored
    check()
    if key and stored is None:
        store.keep(key, data)
    return data
