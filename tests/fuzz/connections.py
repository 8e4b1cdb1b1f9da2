"""Whatever bytes arrive, and however they are cut up, a connection that is not being answered has a deadline."""

import asyncio
from functools import cache
from unittest.mock import Mock

import uvicorn
from uvicorn.server import ServerState

from tests.fuzz.damage import damaged_bytes
from tgi_router.http.connections import ConnectionLimit, LimitedConnection, limit_connections

REQUESTS = [
    b"GET /health HTTP/1.1\r\n\r\n",
    b"GET / HTTP/1.0\r\n\r\n",
    b"POST /read HTTP/1.1\r\ncontent-length: 3\r\n\r\nabc",
    b"POST /refuse HTTP/1.1\r\ncontent-length: 3\r\nexpect: 100-continue\r\n\r\nabc",
    b"POST /read HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\nx: y\r\n\r\n",
    b"POST /read HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\ncontent-length: 1\r\n\r\na",
    b"\r\n",
]


async def application(scope, receive, send):
    while scope["path"] == "/read" and (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})


@cache
def config():
    return uvicorn.Config(
        limit_connections(application), ws="none", log_config=None, access_log=False, proxy_headers=False
    )


async def converse(dice, data):
    """Gives the number of answers."""
    transport, limit = Mock(get_extra_info=lambda *_: None), ConnectionLimit(1)
    transport.is_closing = lambda: transport.close.called
    connection = LimitedConnection(limit, config=config(), server_state=ServerState(), app_state={})
    connection.connection_made(transport)
    while data and not transport.is_closing():
        length = 1 + dice.below(dice.pick([4, 200]))
        connection.data_received(data[:length])
        data = data[length:]
        for _ in range(dice.below(3)):
            await asyncio.sleep(0)
    for _ in range(40):
        await asyncio.sleep(0)
    assert connection._deadlines
    connection.connection_lost(None)
    await asyncio.wait_for(asyncio.gather(*connection.tasks), 60)
    assert not limit.sending_since and limit.admit(Mock())
    return sum(call.args[0].startswith(b"HTTP/1.1 200") for call in transport.write.call_args_list)


def http_bytes(dice, folder):
    requests = [dice.pick(REQUESTS) for _ in range(1 + dice.below(4))]
    data = b"".join(requests)
    if dice.below(2):
        asyncio.run(converse(dice, damaged_bytes(dice, data)))
    elif REQUESTS[1] not in requests:
        assert asyncio.run(converse(dice, data)) == len(requests) - requests.count(b"\r\n")


TARGETS = [http_bytes]
