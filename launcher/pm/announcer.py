"""Lines for an event manager or a service directory, sent by a thread, so that neither can hold up the service."""

import re
import socket
import threading
from collections import deque
from collections.abc import Callable

from gapfit.launcher.pm.sockets import connect
from gapfit.payload.errors import InputError

BACKLOG = 16 << 20  # bytes kept for a listener that is away or slow; beyond that, the oldest lines are dropped
_RETRY = 0.5
_FAREWELL = 2.0  # how long the last lines may delay the service's end


def _dialler(address: str) -> Callable[[], socket.socket]:
    if "/" in address or ":" not in address:
        return lambda: connect(address)
    if not (tcp := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", address)) or not 0 < int(tcp[2]) < 65536:
        raise InputError(f"{address!r} is not an address: give a socket's path, or HOST:PORT")
    return lambda: socket.create_connection((tcp[1], int(tcp[2])), timeout=60)


class Announcer:
    """Each line has a connection of its own, so that a listener can restart between any two."""

    def __init__(self, address: str, warn: Callable[[str], None]) -> None:
        self._dial = _dialler(address)
        self._address, self._warn = address, warn
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._dropping = False
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, line: str) -> None:
        with self._changed:
            self._lines.append(f"{line}\n".encode())
            self._size += len(self._lines[-1])
            while self._size > BACKLOG and len(self._lines) > 1:
                self._size -= len(self._lines.popleft())
                if not self._dropping:
                    self._warn(f"{self._address} is too far behind: its oldest lines are being dropped")
                self._dropping = True
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(_FAREWELL)

    def _run(self) -> None:
        while line := self._next():
            if not self._deliver(line):
                return

    def _next(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._lines or self._closing.is_set())
            line = self._lines.popleft() if self._lines else b""
            self._size -= len(line)
            self._dropping &= bool(self._lines)
            return line

    def _deliver(self, line: bytes) -> bool:
        warned = False
        while True:
            last_try = self._closing.is_set()
            try:
                with self._dial() as connection:
                    connection.sendall(line)
                return True
            except (OSError, UnicodeError) as error:
                if last_try:
                    return False
                if not warned:
                    self._warn(f"cannot reach {self._address}, and will keep trying: {error}")
                warned = True
            self._closing.wait(_RETRY)
