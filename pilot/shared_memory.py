"""MPICH 5 leaves its files in /dev/shm unless its ranks reach MPI_Finalize, and they take memory until a reboot.

A file that loses its name goes on serving the processes that have mapped it.
"""

import contextlib
import os
import re
from collections.abc import Iterable

_FOLDER = "/dev/shm"
_MAPPED = re.compile(rb" (/dev/shm/mpich_\w+)$", re.MULTILINE)


def _unlink(paths: Iterable[str] | Iterable[bytes]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # another rank was first
            os.unlink(path)


def free_mapped(pids: Iterable[int]) -> None:
    """What these have mapped. They must all be past MPI_Init, or be about to end."""
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            _unlink(_MAPPED.findall(maps.read()))


def free_world(name: str) -> None:
    """What the ranks of this PMI world have left. The files bear the FNV-1a hash of its name."""
    number = 0x811C9DC5
    for byte in name.encode():
        number = (number ^ byte) * 0x01000193 & 0xFFFFFFFF
    with contextlib.suppress(OSError):
        ours = filter(re.compile(rf"mpich_\w+_{number:x}_\d+").fullmatch, os.listdir(_FOLDER))
        _unlink(f"{_FOLDER}/{file}" for file in ours)
