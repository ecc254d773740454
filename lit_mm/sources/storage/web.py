"""fsspec's HTTP client, with time-outs and the user's proxies, and kept from private addresses at every redirect."""

import asyncio
import socket
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import aiohttp
from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem

from lit_mm.errors import BadFile
from lit_mm.sources.storage.reach import is_private, named_servers, server_name


def _refuse_private(host: str, port: int | None, addresses: Iterable[str]) -> None:
    if server_name(host, port) not in named_servers and any(map(is_private, addresses)):
        raise BadFile(f"it leads to {host}:{port}, a private address. If you trust it, set `images` to that server.")


class _Resolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that are then connected to, as a name may resolve otherwise a second time."""

    async def resolve(self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET) -> Any:
        found = await super().resolve(host, port, family)
        _refuse_private(host, port, [item["host"] for item in found])
        return found


@lru_cache(maxsize=4096)
def _addresses_of(host: str) -> list[str]:
    try:
        return [str(address[0]) for *_, address in socket.getaddrinfo(host, None)]
    except OSError:
        return []  # Behind a proxy, often only the proxy can resolve outside names.


async def _guard(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """`_Resolver` sees neither a host that is a number nor one that a proxy is asked for."""
    host, port = request.url.raw_host or "", request.url.port
    _refuse_private(host, port, [host])
    if request.proxy:
        named_servers.add(server_name(request.proxy.raw_host or "", request.proxy.port))
        _refuse_private(host, port, await asyncio.to_thread(_addresses_of, host))
    return await send(request)


async def session(silent_seconds: float, **configured: Any) -> aiohttp.ClientSession:
    """`configured` are the `client_kwargs` of the user's fsspec configuration."""
    timeout = aiohttp.ClientTimeout(total=600, sock_connect=silent_seconds, sock_read=silent_seconds)
    connector = aiohttp.TCPConnector(resolver=_Resolver())
    options: dict[str, Any] = {"timeout": timeout, "trust_env": True, **configured}
    return aiohttp.ClientSession(connector=connector, middlewares=[_guard], **options)


@sync_wrapper
async def measured(client: HTTPFileSystem, url: str) -> dict[str, Any]:
    """What fsspec's `info` lacks of a body that has neither a length nor chunks. Nothing for any other.

    Such a body looks whole wherever it is cut, so two downloads must agree on its size.
    """
    get = partial((await client.set_session()).get, url, raise_for_status=True, **client.kwargs)
    async with get() as response:
        if response.content_length is not None or "Transfer-Encoding" in response.headers:
            return {}
        size = len(await response.read())
    async with get() as response:
        second_size = len(await response.read())
    if second_size != size:
        raise EOFError("two downloads differ in length")
    return {"size": size, "partial": False}
