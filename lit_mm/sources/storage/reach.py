"""Which files and servers a dataset can make us read.

The user names an entry's `path` and `images`. All other places are named by the dataset, which may be a stranger's.
"""

import ipaddress
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache

from yarl import URL

from lit_mm.errors import BadFile
from lit_mm.runtime.cache import cache_root

PROTOCOL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
HTTP = re.compile(r"https?://[^/?#]*", re.IGNORECASE)
_ORIGIN = re.compile(r"(.*::)?[^/]*(//[^/]*)?", re.DOTALL)
"""A URL up to its host or bucket. Of a chained URL, up to that of its last link."""
_CLOUD = re.compile(r"(s3a?|gc?s|az|abfss?|oss|hf)://(?!.*::)", re.DOTALL)
"""Stores whose server a URL does not choose."""
_NAT64 = ipaddress.ip_network("64:ff9b::/96")

named_servers: set[str] = set()
"""The HTTP servers that the user has named. Only these may have a private address."""
_dataset: ContextVar[tuple[tuple[str, ...], bool]] = ContextVar("dataset", default=((), False))
"""The own places of the dataset that is being read, and whether it is from the Hub or a server."""


@lru_cache(maxsize=4096)
def is_private(host: str) -> bool:
    """Whether a host is, by its spelling alone, not on the public internet. No name is resolved."""
    host = host.rstrip(".").lower()
    with suppress(OSError, ValueError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # As in 127.1, 0x7f000001 and 2130706433.
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] in ("localhost", "")
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_private(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address.is_site_local or address.is_reserved or address.sixtofour:
            return True
    return not address.is_global or address.is_multicast


def server_name(host: str, port: int | None) -> str:
    """Both usual ports count as one, as servers redirect from HTTP to HTTPS."""
    return f"{host}:{port if port not in (80, 443) else 80}"


def server_of(url: str) -> tuple[str, bool]:
    """The server of a URL or path, or its bucket, and whether that is a private HTTP server by its spelling."""
    if not (found := HTTP.match(url)):
        return _ORIGIN.match(url)[0], False  # type: ignore[index]
    try:
        origin = URL(found[0])
        return server_name(origin.raw_host or "", origin.port), is_private(origin.raw_host or "")
    except ValueError:
        return found[0], False  # The client cannot parse it either.


@contextmanager
def confined(path: str, *others: str | None) -> Iterator[None]:
    """Within the block, `storage` sees only what the dataset at `path` may name. `others` are its further places."""
    hub_copy = re.match(re.escape(f"{cache_root().as_posix()}/hub/") + "[^/]+", path)
    own = hub_copy[0] if hub_copy else path, *filter(None, others)
    token = _dataset.set((own, bool(hub_copy or PROTOCOL.match(path))))
    try:
        yield
    finally:
        _dataset.reset(token)


def objection(path: str) -> str | None:
    """Why the dataset that is being read may not name this place. None if it may, or if none is being read."""
    own, is_foreign = _dataset.get()
    path = path if "::" in path else path.removeprefix("file://")
    if not PROTOCOL.match(path):
        if not is_foreign or any(_is_inside(path, folder) for folder in own):
            return None
        return "a local file outside the dataset, which is from the Hub or a server"
    server, is_private_server = server_of(path)
    if not own or any(server == server_of(place)[0] for place in own):
        return None
    if is_private_server:
        return "a private address"
    return None if HTTP.match(path) or _CLOUD.match(path) else "neither a web address nor in a cloud store"


def _is_inside(path: str, folder: str) -> bool:
    """After a link, `..` leads elsewhere than it seems to."""
    return f"{path}/".startswith(folder.rstrip("/") + "/") and ".." not in path.split("/")


def redact(text: str) -> str:
    """Remove the user name and password from any URL."""
    return re.sub(r"(?<=://)[^/\s@]*:[^/\s@]*@", "", text)


def check(path: str) -> None:
    if why := objection(path):
        raise BadFile(f"{redact(path)} is {why}, and is not read. If you trust it, set `images` to its folder.")
