"""Who owns the workspace. No file locks: they cannot be trusted across the hosts of NFS or Lustre.

Leases are numbered files in `lease/`, made with link(), which succeeds for one claimant only. The highest number
holds. Its file's modification time is the heartbeat, and `<number>.free` says that it was released.
"""

import contextlib
import os
import threading
from enum import IntEnum
from pathlib import Path

import msgspec
from msgspec import Struct

from gapfit.payload.errors import GapfitError
from gapfit.workspace.process import Process

BEAT = 2.0
TIMEOUT = 20.0  # of silence, after which an owner is replaced


class DeposedError(GapfitError):
    """Another process has taken the lease. Nothing more may be done in its name."""


class Role(IntEnum):
    """A higher role can do all that a lower one does, so a lower one steps aside when asked."""

    COMMAND = 0  # holds the lease for one operation
    RUN = 1
    BATCH_RUN = 2
    LAUNCHER = 3


class Holder(Struct, frozen=True):
    process: Process
    role: Role


def newest_in(folder: Path) -> int:
    """The highest lease number among a folder's names, or 0."""
    return max((int(name) for name in os.listdir(folder) if name.isdigit()), default=0)


def _read(folder: Path, number: int) -> tuple[Holder | None, float]:
    """The holder, if the file survived whole, and its last heartbeat."""
    try:
        with open(folder / str(number), "rb") as file:  # opening makes NFS fetch the time afresh
            heartbeat, content = os.fstat(file.fileno()).st_mtime, file.read()
    except FileNotFoundError:
        return None, 0.0
    try:
        return msgspec.json.decode(content, type=Holder), heartbeat
    except msgspec.DecodeError:
        return None, heartbeat


def _is_over(folder: Path, number: int, holder: Holder | None) -> bool:
    return (folder / f"{number}.free").exists() or (holder is not None and holder.process.is_proven_dead())


def file_clock(folder: Path) -> float:
    """The time by the file server's clock, which is the one that stamps heartbeats."""
    (clock := folder / "clock").touch()
    return clock.stat().st_mtime


class Lease:
    def __init__(self, folder: Path, number: int, holder: Holder) -> None:
        self.number = number
        self.holder = holder
        self._folder = folder
        self._ended = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    @classmethod
    def claim(cls, folder: Path, role: Role) -> Lease | Holder | None:
        """The lease if it was to be had, else who has it, if that is known."""
        if last := newest_in(folder):
            holder, heartbeat = _read(folder, last)
            if not _is_over(folder, last, holder) and file_clock(folder) - heartbeat < TIMEOUT:
                return holder
        holder = Holder(Process.this(), role)
        draft, path = folder / f"draft-{os.urandom(8).hex()}", folder / str(last + 1)
        try:
            draft.write_bytes(msgspec.json.encode(holder))
            with contextlib.suppress(FileExistsError):  # which NFS can also say of a link that it made
                os.link(draft, path)
            won = draft.stat().st_nlink == 2
        finally:
            draft.unlink(missing_ok=True)
        # A claimant that slept may have linked a number that was long since used and pruned.
        return cls(folder, last + 1, holder) if won and newest_in(folder) == last + 1 else None

    def confirm(self) -> None:
        if (newest := newest_in(self._folder)) != self.number:
            successor = _read(self._folder, newest)[0]
            raise DeposedError(f"the workspace was taken over{f' by {successor.process}' if successor else ''}")

    def is_over(self, number: int) -> bool:
        """Whether the holder of an earlier lease is sure never to write again."""
        return _is_over(self._folder, number, _read(self._folder, number)[0])

    def now(self) -> float:
        return file_clock(self._folder)

    def prune(self) -> None:
        for name in os.listdir(self._folder):
            if (number := name.removesuffix(".free")).isdigit() and int(number) < self.number:
                (self._folder / name).unlink(missing_ok=True)

    def release(self) -> None:
        self._ended.set()
        with contextlib.suppress(OSError, DeposedError):  # then it lapses by itself
            self.confirm()
            os.link(self._folder / str(self.number), self._folder / f"{self.number}.free")

    def _beat(self) -> None:
        while not self._ended.wait(BEAT):
            with contextlib.suppress(OSError):
                os.utime(self._folder / str(self.number))
