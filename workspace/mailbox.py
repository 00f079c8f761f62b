"""Requests as files, which reach the owner from any node that sees the workspace, with no port open.

`requests/<id>.ask` is answered by `requests/<id>.reply`. Each appears whole, by rename.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gapfit.payload.errors import GapfitError, InputError
from gapfit.workspace.requests import AnyRequest, Request

ABANDONED = 60.0  # a sender touches its request while it waits; one that was killed must not act a day later


class Reply(Struct):
    value: Raw = Raw(b"\xc0")
    error: str | None = None
    bad_input: bool = False

    def open(self, request: Request[Any]) -> Any:
        if self.error is not None:
            raise (InputError if self.bad_input else GapfitError)(self.error)
        return msgspec.msgpack.decode(self.value, type=request.reply)


def _publish(path: Path, content: object) -> None:
    draft = path.with_suffix(f".draft{os.getpid()}")
    draft.write_bytes(msgspec.msgpack.encode(content))
    os.rename(draft, path)


class Letter:
    """The sender's side of one request."""

    def __init__(self, folder: Path, request: Request[Any]) -> None:
        self.id = f"{time.time_ns()}-{os.urandom(6).hex()}"
        self.posted = False
        self._request = request
        self._ask, self._reply = folder / f"{self.id}.ask", folder / f"{self.id}.reply"

    def post(self) -> None:
        try:
            os.utime(self._ask)
        except FileNotFoundError:
            self.posted = True
            _publish(self._ask, self._request)

    def reply(self) -> Reply | None:
        # Listing the folder, unlike looking for the file, makes NFS forget that it was not there.
        if self.posted and self._reply.name in os.listdir(self._reply.parent):
            return msgspec.msgpack.decode(self._reply.read_bytes(), type=Reply)
        return None

    def withdraw(self) -> None:
        if self.posted:
            self._ask.unlink(missing_ok=True)
            self._reply.unlink(missing_ok=True)


class Mailbox:
    """The owner's side."""

    def __init__(self, folder: Path, now: Callable[[], float]) -> None:
        self._folder = folder
        self._now = now

    def collect(self) -> Iterator[tuple[str, Request[Any] | Reply]]:
        """Each waiting request, or the reply to one that cannot be read."""
        names = set(os.listdir(self._folder))
        now = self._now() if names else 0.0
        for name in sorted(names):
            path = self._folder / name
            with contextlib.suppress(FileNotFoundError):  # withdrawn
                if now - path.stat().st_mtime > ABANDONED and f"{path.stem}.ask" not in names - {name}:
                    path.unlink()
                elif path.suffix == ".ask" and f"{path.stem}.reply" not in names:
                    try:
                        yield path.stem, msgspec.msgpack.decode(path.read_bytes(), type=AnyRequest)
                    except msgspec.DecodeError as error:
                        yield path.stem, Reply(error=f"the launcher is of another version; restart it ({error})")

    def answer(self, request_id: str, reply: Reply) -> None:
        _publish(self._folder / f"{request_id}.reply", reply)
