"""One file's bytes on their way to the disk: resumed, summed and checked."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from gapfit.stagers import CorruptError, PassingError, StagingError
from gapfit.stagers.base import Entry, Reading
from gapfit.stagers.checksums import Digest, kind_of
from gapfit.stagers.meter import Meter

_LARGE = 32 << 20  # from here on, summing gets a thread of its own, and the disk is set to work at each such step
_BEHIND = 8  # chunks, that the summing may be


def size_on_disk(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _expected(entry: Entry, checksum: str | None) -> str | None:
    if checksum and entry.checksum and kind_of(checksum) == kind_of(entry.checksum) and checksum != entry.checksum:
        raise StagingError(f"its checksum is {entry.checksum} on the server, and should be {checksum}")
    return checksum or entry.checksum


@contextlib.contextmanager
def _summing(digest: Digest | None, size: int | None) -> Iterator[Callable[[bytes], None]]:
    if digest is None or (size is not None and size < _LARGE):
        yield digest.update if digest else lambda _: None
        return
    behind: deque[Future[None]] = deque()

    def update(chunk: bytes) -> None:
        behind.append(thread.submit(digest.update, chunk))
        if len(behind) > _BEHIND:
            behind.popleft().result()

    with ThreadPoolExecutor(1) as thread:
        yield update


def receive(reading: Reading, path: str, checksum: str | None, meter: Meter, grow: Callable[[int], object]) -> int:
    """Write it at `path`, which holds what comes before its offset. Returns its size, once it is whole and synced.

    `grow` is told each new size of a file that came without one, before that is written.
    """
    entry, size = reading.entry, reading.offset
    expected = _expected(entry, checksum)
    digest = Digest(kind_of(expected)) if expected else None
    if not size:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # not truncated: an owner that was replaced may still write to it
    elif digest:
        digest.read(path, size)
    meter.add(size)
    with open(path, "r+b" if size else "xb") as file, _summing(digest, entry.size) as update:
        flushed = file.seek(size)
        for chunk in reading.chunks:
            size += len(chunk)
            if entry.size is None:
                grow(size)
            elif size > entry.size:
                break
            update(chunk)
            file.write(chunk)
            file.flush()
            meter.add(len(chunk))
            if size - flushed >= _LARGE:
                # On pages that are not yet written, this only starts the writing, which leaves the sync little to do.
                os.posix_fadvise(file.fileno(), flushed, size - flushed, os.POSIX_FADV_DONTNEED)
                flushed = size
        os.fdatasync(file.fileno())
    if entry.size is not None and size < entry.size:
        raise PassingError(f"it ended after {size} of its {entry.size} bytes")
    if entry.size not in (None, size) or (digest and str(digest) != expected):
        os.unlink(path)
        if entry.size not in (None, size):
            raise CorruptError(f"it is longer than the {entry.size} bytes that it was said to have")
        raise CorruptError(f"its checksum is {digest}, and should be {expected}")
    if entry.mode is not None:
        os.chmod(path, entry.mode | 0o600)
    return size
