"""Find a payload's outputs in its sandbox, and put each file in its place: verified, and whole or not at all."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gapfit.payload.files import Output, below, is_folder, is_glob, matches, parent_and_name
from gapfit.stagers import CorruptError, LostOutputError, MissingError, PassingError, StagingError
from gapfit.stagers.base import CHUNK, Stager, Upload, inside
from gapfit.stagers.cache import hashed
from gapfit.stagers.checksums import Digest, kind_of
from gapfit.stagers.meter import Meter


class UnseenError(PassingError):
    """A compute node has written it, and this host may not see it yet."""


class Parcel(NamedTuple):
    name: str  # in the sandbox
    path: str | None  # None for an empty folder
    url: str


def _unreadable(name: str, error: OSError) -> StagingError:
    kind = UnseenError if error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO) else LostOutputError
    return kind(f"cannot read {name!r} in its sandbox: {error.strerror}")


def _members(sandbox: str, name: str, url: str, above: tuple[str, ...] = ()) -> Iterator[Parcel]:
    try:
        path = os.path.realpath(f"{sandbox}/{name}")
        if not f"{path}/".startswith(f"{sandbox}/"):
            raise LostOutputError(f"{name!r} is a link that leads out of its sandbox: copy the file instead")
        mode = os.stat(path).st_mode
        names = sorted(os.listdir(path)) if stat.S_ISDIR(mode) else None
    except OSError as error:
        raise _unreadable(name, error) from None
    if path in above:
        raise LostOutputError(f"{name!r} is a link that leads in a circle")
    if names is None and not stat.S_ISREG(mode):
        raise LostOutputError(f"{name!r} is neither a file nor a folder")
    if not names:
        yield Parcel(name, path if names is None else None, url)
    for member in names or ():
        yield from _members(sandbox, f"{name}/{member}", inside(url, member), (*above, path))


def parcels(sandbox: str, output: Output) -> list[Parcel]:
    """A folder is merged into its target, so nothing that was there is lost but files of the same name."""
    assert output.url
    sandbox, url, found = os.path.realpath(sandbox), output.url, list[Parcel]()
    if not (names := matches(sandbox, output.name)) and not output.optional:
        raise UnseenError("it is not in the sandbox")
    # Below the folder, a match keeps its path from the first part of the name that varies.
    fixed = len(list(itertools.takewhile(lambda part: not is_glob(part), output.name.split("/")[:-1])))
    for match in names:
        found += _members(sandbox, match, inside(url, "/".join(match.split("/")[fixed:])) if is_folder(url) else url)
    return found


class _Sending:
    def __init__(self, name: str, path: str, meter: Meter, *, sums: bool) -> None:
        self._name, self._path, self._meter, self._sums = name, path, meter, sums
        self._digest: Digest | None = None  # of the last whole pass
        try:
            meter.size = self.size = os.path.getsize(path)
        except OSError as error:
            raise _unreadable(name, error) from None

    def chunks(self) -> Iterator[bytes]:
        digest, self._meter.done = Digest("adler32") if self._sums else None, 0
        try:
            with open(self._path, "rb", 0, opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW)) as file:
                while chunk := file.read(CHUNK):
                    self._meter.add(len(chunk))
                    if self._meter.done > self.size:
                        break
                    if digest:
                        digest.update(chunk)
                    yield chunk
        except OSError as error:
            raise _unreadable(self._name, error) from None
        if self._meter.done != self.size:
            raise PassingError("it changed while it was read")
        self._digest = digest

    def checksum(self, kind: str) -> str:
        streamed = self._digest and self._digest.kind == kind
        return str(self._digest if streamed else Digest(kind).read(self._path, self.size))


def _verify(stager: Stager, url: str, sent: _Sending, *, may_be_hidden: bool) -> None:
    try:
        entry = stager.stat(url)
    except MissingError:
        raise CorruptError("the server took it, and then did not have it") from None
    except StagingError as error:
        if may_be_hidden and not isinstance(error, PassingError):
            return  # a place that takes files and does not show them
        raise
    if entry.size not in (None, sent.size):
        raise CorruptError(f"{entry.size} bytes arrived, of {sent.size}")
    if entry.checksum and entry.checksum != (own := sent.checksum(kind_of(entry.checksum))):
        raise CorruptError(f"it arrived with the checksum {entry.checksum}, and should have {own}")


def _look(stager: Stager, url: str) -> tuple[int | None, str | None] | None:
    """The size and version of what is there. None if the server does not tell."""
    try:
        entry = stager.stat(url)
    except MissingError:
        return -1, None
    except StagingError:
        return None
    return entry.size, entry.version


def _is_stump(stager: Stager, url: str, before: object, size: int) -> bool:
    """Whether a write in place, which has failed, left part of a file."""
    after = _look(stager, url) if before else None
    return after is not None and after != before and after[0] is not None and 0 <= after[0] < size


def deliver(stager: Stager, parcel: Parcel, confirm: Callable[[], object], meter: Meter) -> None:
    """One try. `confirm` is called before the file appears, and may raise to prevent that."""
    if parcel.path is None:
        stager.make_folder(parcel.url)
        return
    url, sending = parcel.url, _Sending(parcel.name, parcel.path, meter, sums=not parcel.url.startswith("/"))
    if renames := stager.renames(url):
        folder, name = parent_and_name(url)
        url = below(folder, f".{name[:50]}.{hashed(name)[:8]}.gapfit")  # fixed, so the next try clears up a killed one
    before = None if renames or stager.atomic else _look(stager, url)
    confirm()
    try:
        stager.write(url, Upload(parcel.path, sending.size, sending.chunks))
        _verify(stager, url, sending, may_be_hidden=not renames)
        if renames:
            confirm()
            stager.rename(url, parcel.url)
    except (StagingError, OSError) as error:
        # Anything else may be an older file, and a good one.
        if renames or isinstance(error, CorruptError) or _is_stump(stager, url, before, sending.size):
            with contextlib.suppress(StagingError, OSError):
                stager.remove(url)
        raise
