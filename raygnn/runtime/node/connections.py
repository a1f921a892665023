"""Tests whether this node can open TCP connections to others, as trainers must. No data is sent or read."""

import asyncio
import errno
from collections.abc import Mapping

_OWN_LIMITS = errno.EMFILE, errno.ENFILE  # which say nothing of the network


async def listen(host: str) -> asyncio.Server:
    """Accept connections on a free port of `host`, and close each at once."""
    return await asyncio.start_server(lambda reader, writer: writer.close(), host, 0, backlog=4096)


async def unreachable(places: Mapping[str, tuple[str, int]], timeout_s: float) -> list[str]:
    """Try all `places` at once, and return the names of those that took no connection in time."""
    reached = await asyncio.gather(*(_reaches(*place, timeout_s) for place in places.values()))
    return [name for name, is_reached in zip(places, reached, strict=True) if not is_reached]


async def _reaches(host: str, port: int, timeout_s: float) -> bool:
    try:
        async with asyncio.timeout(timeout_s):
            _, writer = await asyncio.open_connection(host, port)
    except OSError as error:
        return error.errno in _OWN_LIMITS
    writer.close()
    return True
