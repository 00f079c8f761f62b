"""Paths on this host. Their faults are left as OSError, for `translate`."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from functools import partial

from gapfit.stagers import FullError, MissingError, PassingError, StagingError
from gapfit.stagers.base import CHUNK, Entry, Reading, Stager, Upload

_KINDS: dict[int | None, type[StagingError]] = {
    errno.ENOENT: MissingError,
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), FullError),
    **dict.fromkeys((errno.ESTALE, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ETIMEDOUT), PassingError),
}


def translate(error: OSError) -> StagingError:
    cure = " (to copy into it, end the url with /)" * (error.errno == errno.EISDIR)
    return _KINDS.get(error.errno, StagingError)(f"{error.strerror or error}{cure}")


def _entry(status: os.stat_result) -> Entry:
    if stat.S_ISDIR(status.st_mode):
        return Entry(folder=True)
    if not stat.S_ISREG(status.st_mode):
        raise StagingError("it is neither a file nor a folder")
    version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # a program can set only the first time
    return Entry(status.st_size, version, mode=status.st_mode & 0o777)


class Local(Stager):
    def stat(self, url: str) -> Entry:
        return _entry(os.stat(url))

    @contextlib.contextmanager
    def read(self, url: str, offset: int) -> Iterator[Reading]:
        entry = self.stat(url)  # first, since opening a pipe would block
        with open(url, "rb", buffering=0) as file:
            file.seek(offset)
            yield Reading(entry, offset, iter(partial(file.read, CHUNK), b""))
            if _entry(os.fstat(file.fileno())) != entry:
                raise PassingError("it changed while it was read")

    def write(self, url: str, upload: Upload) -> None:
        self.make_folder(os.path.dirname(url))
        self.remove(url)
        with open(url, "xb") as file:
            shutil.copymode(upload.path, url)
            file.writelines(upload.chunks())
            file.flush()
            os.fsync(file.fileno())

    def make_folder(self, url: str) -> None:
        os.makedirs(url, exist_ok=True)

    def rename(self, url: str, to: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            _entry(os.stat(to))  # a device or a pipe must not be replaced
        os.replace(url, to)

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(url)

    def list(self, url: str) -> dict[str, bool]:
        return {found.name: found.is_dir() for found in os.scandir(url)}


STAGER = Local
