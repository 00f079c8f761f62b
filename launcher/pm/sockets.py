"""The service's socket, from both ends. Each end makes sure that the other is the same user."""

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Iterator

from gapfit.payload.errors import GapfitError, InputError


def default_path(workspace: str) -> str:
    """A socket works only on its own host, and several hosts may share a workspace."""
    return os.path.join(workspace, f"pm-{os.uname().nodename}.sock")


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    """The same file by a shorter name: a socket's address holds 107 bytes, which a deep folder outgrows."""
    folder = os.open(os.path.dirname(path) or ".", os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _short(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def is_own(connection: socket.socket) -> bool:
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def _clear(path: str) -> None:
    """Remove the socket of a service that was killed, and nothing else."""
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise InputError(f"{path} exists, and is not a socket: name another with --socket")
    try:
        connect(path).close()
    except ConnectionRefusedError:
        os.unlink(path)
    else:
        raise InputError(f"a service listens on {path} already: use it, or name another with --socket")


@contextlib.contextmanager
def listening(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        os.fchmod(listener.fileno(), 0o600)  # which the file has from its first moment
        try:
            if os.path.lexists(path):
                _clear(path)
            with _short(path) as address:
                listener.bind(address)
        except OSError as error:
            raise InputError(f"cannot listen on {path}: {error.strerror or error}: name another --socket") from None
        listener.listen(socket.SOMAXCONN)
        ours = os.stat(path)
        try:
            yield listener
        finally:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(ours, os.stat(path)):
                    os.unlink(path)


def exchange(path: str, request: bytes) -> bytes:
    """Send one request, and return the reply's line."""
    try:
        connection = connect(path)
    except OSError as error:
        cure = "start one with `gapfit pm serve`, or name its --socket"
        raise GapfitError(f"no service answers on {path} ({error.strerror or error}): {cure}") from None
    with connection, connection.makefile("rb") as replies:
        if not is_own(connection):
            raise GapfitError(f"the service on {path} is another user's: start your own")
        reply = b""
        with contextlib.suppress(ConnectionError):  # it may have refused the request before its end
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            reply = replies.readline()
    if not reply.endswith(b"\n"):
        raise GapfitError(f"the service on {path} ended before it answered")
    return reply
