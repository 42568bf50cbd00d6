# mypy: disable-error-code="import-not-found"
"""openpi's protocol on its own codec, since it publishes its client but not its server.

Like that server, this one runs on asyncio's websockets with no compression, and has no batches.
It does not time its calls, so it does a little less.
"""

import asyncio
import sys
from contextlib import suppress

import numpy as np
from openpi_client.msgpack_numpy import Packer, unpackb
from websockets import ConnectionClosed
from websockets.asyncio.server import ServerConnection, serve

_ACTIONS = np.ones((12, 7), np.float32)


async def answer(robot: ServerConnection) -> None:
    pack = Packer().pack
    with suppress(ConnectionClosed):
        await robot.send(pack({}))  # the metadata
        while True:
            got = sum(each.nbytes for each in unpackb(await robot.recv()).values())
            await robot.send(pack({"actions": _ACTIONS, "got": got}))


async def main(port: int) -> None:
    async with serve(answer, "127.0.0.1", port, compression=None, max_size=None):
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[-1])))
