"""One client's connection: a request, its reply, and limits on how long a client may take over either."""

import asyncio
import contextlib
import select
import traceback
from collections.abc import Awaitable, Callable

from gapfit.launcher.pm.messages import LARGEST, Node, Reader, Refusal
from gapfit.launcher.pm.sockets import is_own

PATIENCE = 30.0  # for a client to send its request, and again to take its reply


async def _receive(reader: asyncio.StreamReader) -> Node:
    parser = Reader()
    try:
        async with asyncio.timeout(PATIENCE):
            while not (request := parser.feed(await reader.read(LARGEST))):
                await asyncio.sleep(0)  # others take turns with a long request
    except TimeoutError:
        raise Refusal("timeout", f"the request was not complete after {PATIENCE:g} s") from None
    return request


async def _while_wanted(answer: Awaitable[str], descriptor: int) -> str:
    """Clients that give up a long wait must not use up our descriptors. One that only closed its half still listens."""
    task, hangup = asyncio.ensure_future(answer), select.poll()
    hangup.register(descriptor, select.POLLHUP)
    while not (await asyncio.wait([task], timeout=1))[0]:
        if hangup.poll(0):
            task.cancel()
            raise ConnectionResetError
    return task.result()


async def attend(
    answer: Callable[[Node], Awaitable[str]], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    connection = writer.get_extra_info("socket")
    with contextlib.suppress(OSError, asyncio.CancelledError):  # the client has gone, or the service is about to
        try:
            if not is_own(connection):
                raise Refusal("forbidden", "only the user who started this service may use it")
            reply = await _while_wanted(answer(await _receive(reader)), connection.fileno())
        except Refusal as refusal:
            reply = refusal.reply()
        except ConnectionError:
            raise
        except Exception as error:
            traceback.print_exc()
            reply = Refusal("internal", f"{type(error).__name__}: {error}").reply()
        async with asyncio.timeout(PATIENCE):
            writer.transport.set_write_buffer_limits(0)
            writer.write(f"{reply}\n".encode())
            await writer.drain()
            writer.write_eof()
            while await reader.read(LARGEST):  # closing on unread input would fail a client that is still sending
                pass
    writer.transport.abort()
