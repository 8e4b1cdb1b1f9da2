"""Fetching the image that a client's URL names, without letting the client reach private addresses through us."""

import ipaddress
import os
import socket
from collections.abc import Callable, Collection
from typing import Any

import aiohttp
from yarl import URL  # a part of aiohttp

from tgi_router.http.errors import InvalidInput
from tgi_router.settings import MAX_IMAGE_REDIRECTS

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity", "User-Agent": "lightshard"}
_CHUNK_BYTES = 65_536
_WRAPS_IPV4 = tuple(map(ipaddress.IPv6Network, ("::ffff:0:0/96", "64:ff9b::/96")))  # mapped, and NAT64
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Python calls these global: Azure's host agent, and parts of the IETF's own block.
_INTERNAL = tuple(map(ipaddress.IPv4Network, ("168.63.129.16/32", "192.0.0.0/24")))


def is_public(host: str) -> bool:
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in block for block in _INTERNAL)
    if any(address in block for block in _WRAPS_IPV4):
        return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
    return address in _GLOBAL_UNICAST and address.is_global and not (address.sixtofour or address.teredo)


async def fetch(address: str, allowed_hosts: Collection[str], limit: int, grown: Callable[[int], None]) -> bytes:
    """At most `limit` bytes, once decompressed. `grown` is told the size of each piece. The caller limits the time."""
    try:
        url = URL(address.strip())
        for _ in range(MAX_IMAGE_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.raw_host:
                raise ValueError
            if isinstance(answer := await _get(url, allowed_hosts, limit, grown), bytes):
                return answer
            url = url.join(answer)
    except ValueError:
        raise InvalidInput(f"an image's URL is not valid, or redirects to one that is not: {address[:200]!r}") from None
    raise InvalidInput(f"an image's URL redirects more than {MAX_IMAGE_REDIRECTS} times: {address[:200]!r}")


async def _get(url: URL, allowed_hosts: Collection[str], limit: int, grown: Callable[[int], None]) -> bytes | URL:
    """The file, or where it has moved. Each hop has its own session, so no cookie or connection carries over."""
    host = url.host_subcomponent
    guard = _Guard(allows_all=host in allowed_hosts or f"{host}:{url.port}" in allowed_hosts)
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver(), socket_factory=guard.open_socket)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, headers=_HEADERS, trust_env=False) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                return URL(response.headers["Location"])
            if response.status != 200:
                raise InvalidInput(f"an image could not be fetched: {host} answered with status {response.status}")
            return await _read(response, limit, grown)
    except (aiohttp.ClientError, OSError) as error:
        if guard.refused and not guard.opened:
            raise InvalidInput(
                f"images are fetched only from public addresses, and {host} has none: "
                "send a `data:` URL, or start the server with --image-host"
            ) from None
        raise InvalidInput(f"an image could not be fetched from {host}: {_reason(error)}") from None


async def _read(response: aiohttp.ClientResponse, limit: int, grown: Callable[[int], None]) -> bytes:
    too_large = InvalidInput(f"a fetched image has up to {limit} bytes", flag="--max-image-fetch-size")
    if (response.content_length or 0) > limit:
        raise too_large
    body = bytearray()
    async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
        body += chunk
        if len(body) > limit:
            raise too_large
        grown(len(chunk))
    return bytes(body)


def _reason(error: Exception) -> str:
    """Without the library's own words, which may quote what the other side sent."""
    if isinstance(error, aiohttp.ClientConnectorDNSError | aiohttp.InvalidURL):
        return "the name is not known"
    if isinstance(error, aiohttp.ClientSSLError):
        return "its certificate or its TLS is not valid"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "its answer is broken"


class _Guard:
    """Sees each address just before it is connected to, so a name that resolves differently each time gains nothing."""

    def __init__(self, allows_all: bool) -> None:
        self._allows_all = allows_all
        self.refused = self.opened = False

    def open_socket(self, info: Any) -> socket.socket:
        family, kind, protocol, _, address = info
        if not (self._allows_all or is_public(address[0])):
            self.refused = True
            raise PermissionError
        self.opened = True
        return socket.socket(family, kind, protocol)
