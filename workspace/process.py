"""Naming a process so that its death can be proven, whatever happens to its id."""

import functools
import os
from pathlib import Path

from msgspec import Struct


@functools.cache
def _machine() -> str:
    """Process ids mean something only within one boot and one PID namespace."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


def _birth(pid: int) -> int | None:
    """Clock ticks since boot, which no step of the clock moves. None if it is gone or a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except FileNotFoundError, ProcessLookupError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])


class Process(Struct, frozen=True):
    host: str
    pid: int
    machine: str
    birth: int

    @classmethod
    def of(cls, pid: int) -> Process:
        return cls(os.uname().nodename, pid, _machine(), _birth(pid) or -1)

    @classmethod
    def this(cls) -> Process:
        return cls.of(os.getpid())

    def is_near(self) -> bool:
        return self.machine == _machine()

    def is_proven_dead(self) -> bool:
        return self.is_near() and _birth(self.pid) != self.birth

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"
