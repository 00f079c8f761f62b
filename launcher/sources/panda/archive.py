"""The log archive that every job must leave."""

import contextlib
import io
import os
import stat
import tarfile
import time
from collections.abc import Iterator
from typing import IO

from gapfit.launcher.sources.panda.offers import SECRETS, Ticket
from gapfit.payload.files import LOGS

LARGEST_FILE, LARGEST_ARCHIVE = 50 * 2**20, 500 * 2**20
JOB_REPORT = "jobReport.json"


def _names(sandbox: str, ticket: Ticket) -> Iterator[str]:
    yield from (*LOGS, JOB_REPORT)
    if ticket.secretive:  # there is no telling which other files its secrets went into
        return
    skipped = {*LOGS, JOB_REPORT, SECRETS, *ticket.inputs, *(file.name for file in ticket.outputs)}
    for folder, _, names in os.walk(sandbox):
        yield from (it for name in sorted(names) if (it := os.path.relpath(f"{folder}/{name}", sandbox)) not in skipped)


def write_archive(file: IO[bytes], folder: str, sandbox: str | None, ticket: Ticket, summary: str) -> None:
    """Plain files alone, so that no link can pull in what is outside the sandbox. Long output keeps its end."""
    room = LARGEST_ARCHIVE
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:

        def add(name: str, content: bytes, changed: float) -> None:
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size, member.mtime = len(content), int(changed)
            archive.addfile(member, io.BytesIO(content))

        add("pilotlog.txt", summary.encode(errors="replace"), time.time())
        for name in _names(sandbox, ticket) if sandbox else ():
            content = None
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = os.lstat(path := f"{sandbox}/{name}")
                if stat.S_ISREG(status.st_mode) and (name in LOGS or status.st_size <= min(LARGEST_FILE, room)):
                    with open(path, "rb") as source:
                        source.seek(max(status.st_size - LARGEST_FILE, 0))
                        content = source.read(LARGEST_FILE)
            if content is not None:
                add(f"payload.{name}" if name in LOGS else name, content, status.st_mtime)
                room -= len(content)
