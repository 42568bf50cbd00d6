"""One bridge's calls to another that has a world, at the address that one has put in the store."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from tempoact.store.worlds import World

TIMEOUT_S = 2.0
FAULTS = (OSError, WebSocketException, asyncio.TimeoutError, ValueError, KeyError)


async def dial(world: World, *, h264: bool = False) -> ClientConnection:
    assert world.relay is not None
    host, port, secret = world.relay
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setblocking(False)
    try:
        await asyncio.get_running_loop().sock_connect(sock, (host, port))  # past any proxy
        url = f"ws://[{host}]:{port}/play" if ":" in host else f"ws://{host}:{port}/play"
        relay = await connect(url, sock=sock, max_size=None, max_queue=1)
    except BaseException:
        sock.close()
        raise
    try:
        await send(relay, "hello", watch=world.watch_id, relay=secret, h264=h264)
    except BaseException:
        relay.transport.abort()
        raise
    return relay


async def send(relay: ClientConnection, kind: str, /, **fields: Any) -> None:
    await relay.send(msgspec.json.encode({"type": kind, **fields}), text=True)


async def is_in_another_tab(world: World, tab: str) -> bool:
    """A bridge that does not answer may have been killed, so it keeps nobody out."""
    with suppress(*FAULTS):
        return bool(world.relay) and await asyncio.wait_for(_probe(world, tab), TIMEOUT_S)
    return False


async def _probe(world: World, tab: str) -> bool:
    relay = await dial(world)
    try:
        await send(relay, "probe", world=world.id, tab=tab)
        while (message := msgspec.json.decode(await relay.recv()))["type"] != "reply":
            pass
        return message["is_taken"] is True
    finally:
        relay.transport.abort()
