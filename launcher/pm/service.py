"""`gapfit pm serve`: the socket, the pilot and the announcers, from start to end."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gapfit.launcher.groups.direct import DirectPilot
from gapfit.launcher.pm import sockets
from gapfit.launcher.pm.announcer import Announcer
from gapfit.launcher.pm.connections import attend
from gapfit.launcher.pm.messages import element
from gapfit.launcher.pm.requests import COMPONENT, Groups
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import GapfitError
from gapfit.workspace.owner import create

_KILL_PATIENCE = 10.0


async def _run(pilot: DirectPilot, groups: Groups, listener: socket.socket, ready: Callable[[], None]) -> None:
    loop, stop, failures = asyncio.get_running_loop(), asyncio.Event(), list[GapfitError]()

    def hear() -> None:
        try:
            for event in pilot.poll():
                groups.hear(event)
        except GapfitError as error:
            loop.remove_reader(pilot)
            groups.abandon(str(error))
            failures.append(error)
            stop.set()

    loop.add_reader(pilot, hear)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, stop.set)
    # A copy, so that the socket is held, and no second service takes its name, until the pilot has ended.
    server = await loop.create_unix_server(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), partial(attend, groups.answer)),
        sock=listener.dup(),
        backlog=socket.SOMAXCONN,
        cleanup_socket=False,  # `listening` removes it, and knows its real path
    )
    ready()
    await stop.wait()
    with contextlib.suppress(TimeoutError):  # closing the pilot ends what is left
        await asyncio.wait_for(groups.close(), _KILL_PATIENCE)
    server.close()
    if clients := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(clients, timeout=1)  # those who waited for a group get their reply
    if failures:
        raise failures[0]


def serve(
    settings: Settings,
    workspace: str,
    path: str,
    events: str | None,
    directory: str | None,
    tell: Callable[[str], None],
) -> None:
    """Returns after a signal to end, and raises GapfitError if the pilot dies."""
    with contextlib.ExitStack() as stack:
        manager, registry = (
            stack.enter_context(contextlib.closing(Announcer(address, tell))) if address else None
            for address in (events, directory)
        )
        create(root := Path(workspace).absolute())
        listener = stack.enter_context(sockets.listening(path))
        (root / "pm").mkdir(0o700, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=root / "pm")
        pilot = stack.enter_context(DirectPilot(settings, folder))
        # Each waiting client takes a descriptor. The pilot has started, so its processes keep the user's limit.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        def ready() -> None:
            if registry:
                place = {"host": os.uname().nodename, "socket": os.path.abspath(path), "pid": os.getpid()}
                registry.send(element("register", {"component": COMPONENT} | place))
                stack.callback(registry.send, element("deregister", {"component": COMPONENT} | place))
            tell(f"Serving on {path}, with processes on {' '.join(dict.fromkeys(pilot.hosts))}.")

        asyncio.run(_run(pilot, Groups(pilot, manager.send if manager else None), listener, ready))
