"""The guard on images' URLs. Names resolve from a table, and every connection goes to one loopback server."""

import asyncio
import socket
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.support.web_server import web_server
from tgi_router.http.errors import InvalidInput
from tgi_router.http.fetching import fetch, is_public

PUBLIC = "93.184.215.14"
PRIVATE = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 198.18.0.1 192.0.0.9 224.0.0.1
    255.255.255.255 168.63.129.16 ::1 :: fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1
    64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001:0:4136:e378:8000:63bf:3fff:fdd2 2001:db8::1
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def web():
    with web_server() as server:
        yield server


@pytest.fixture
def network(web, monkeypatch):
    """`names` maps a name to the answers of successive look-ups. `asked` lists where connections were meant to go."""
    names, asked = {"pictures.test": [[PUBLIC]], "inside.test": [["10.0.0.1"]]}, []

    def look_up(name, port, *_, **__):
        if name not in names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        addresses = names[name].pop(0) if len(names[name]) > 1 else names[name][0]
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", (one, port, 0, 0))
            if ":" in one
            else (socket.AF_INET, socket.SOCK_STREAM, 6, "", (one, port))
            for one in addresses
        ]

    class Confined(socket.socket):
        def connect(self, address):
            asked.append(address[0])
            assert self.family == socket.AF_INET
            super().connect(("127.0.0.1", web.server_port))

        connect_ex = sendto = None

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "socket", Confined)
    web.seen.clear()
    return SimpleNamespace(names=names, asked=asked)


def get(url, allowed=(), limit=1000):
    loop = asyncio.SelectorEventLoop()  # not uvloop, which would resolve and connect without the socket module
    try:
        return loop.run_until_complete(fetch(url, allowed, limit, lambda _: None))
    finally:
        loop.close()


def via(url, host="pictures.test"):
    return f"http://{host}/to/{quote(url, safe='')}"


@pytest.mark.parametrize("address", PRIVATE)
def test_a_private_address_is_refused_before_any_connection(network, address):
    network.names["disguise.test"] = [[address]]
    literal = f"http://[{address}]/file/x" if ":" in address else f"http://{address}/file/x"
    for url in (literal, "http://disguise.test/file/x", "https://disguise.test/file/x"):
        with pytest.raises(InvalidInput, match=r"only from public addresses.*--image-host"):
            get(url)
    assert network.asked == []
    with pytest.raises(InvalidInput, match="only from public addresses"):
        get(via(literal))
    assert network.asked == [PUBLIC]


@pytest.mark.parametrize("host", ["2130706433", "0x7f.1", "127.1", "0177.0.0.1", "pictures.test@127.0.0.1"])
def test_other_spellings_of_an_address_gain_nothing(network, host):
    network.names[host] = [["127.0.0.1"]]
    with pytest.raises(InvalidInput):
        get(f"http://{host}/file/x")
    assert network.asked == []


def test_public_addresses_are_fetched_from(network):
    assert all(map(is_public, (PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2606:2800:21f:cb07::1")))
    network.names["mixed.test"] = [["10.0.0.1", "::1", PUBLIC]]
    assert get(" HTTP://Pictures.Test/file/cat") == get(via("/file/cat")) == get("http://mixed.test/file/cat") == b"cat"
    assert set(network.asked) == {PUBLIC}


def test_a_name_that_turns_private_is_refused(network):
    network.names["pictures.test"] = [[PUBLIC], ["127.0.0.1"]]
    with pytest.raises(InvalidInput, match="only from public addresses"):
        get(via("/file/x"))
    assert network.asked == [PUBLIC]


def test_an_allowed_host_allows_no_other_host_or_port(network):
    assert get("http://inside.test:81/file/a", ["inside.test"]) == get(
        via("http://inside.test/file/a"), ["inside.test:80"]
    )
    network.asked.clear()
    for url in ("http://inside.test:81/file/a", via("http://10.0.0.2/file/a", "inside.test")):
        with pytest.raises(InvalidInput, match="only from public addresses"):
            get(url, ["inside.test:80"])
    assert network.asked == ["10.0.0.1"]


def test_no_proxy_is_used_and_no_credential_follows_a_redirect(network, web, monkeypatch):
    network.names |= {"other.test": [[PUBLIC]], "proxy.test": [["93.184.215.15"]]}
    monkeypatch.setenv("http_proxy", "http://proxy.test:3128")
    assert get(via("http://other.test/file/a", "user:word@pictures.test")) == b"a"
    (_, first), (_, second) = web.seen
    assert (network.asked, "Authorization" in first) == ([PUBLIC, PUBLIC], True)
    assert not {"Authorization", "Cookie"} & set(second)


@pytest.mark.parametrize("path", ["zeros/1001", "declared/999999999", "gzip/1001", "gzip/20000000"])
def test_a_file_is_limited_once_decompressed(network, path):
    with pytest.raises(InvalidInput, match=r"up to 1000 bytes.*--max-image-fetch-size"):
        get(f"http://pictures.test/{path}")
    assert get("http://pictures.test/zeros/1000") == get("http://pictures.test/gzip/1000") == bytes(1000)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://pictures.test/missing/", "status 404"),
        ("http://pictures.test/declared/10", "its answer is broken"),
        ("https://pictures.test/file/x", "TLS"),
        ("http://unknown.test/file/x", "name is not known"),
        (via("file:///etc/hostname"), "not valid"),
        (via("/to/" * 6 + "/file/x"), "redirects more than 5 times"),
        ("http://", "not valid"),
        ("http://[/", "not valid"),
        ("http://pictures.test:99999/", "not valid"),
        (f"http://{'a' * 70}.test/", "not valid|not known"),
    ],
)
def test_a_failure_names_its_cause(network, url, problem):
    with pytest.raises(InvalidInput, match=problem):
        get(url)
