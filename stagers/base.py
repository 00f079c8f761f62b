"""What a stager is, and which one serves a URL.

A stager makes one try at one thing, and says why it failed with the errors of `gapfit.stagers`. Checksums, resuming,
retrying and atomic placement are done above it. Many threads share one, and each call must have a time limit.
"""

import importlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple

from msgspec import Struct

from gapfit.payload.extras import how_to_install
from gapfit.payload.files import GFAL, STAGERS, below, scheme_of, stager_name
from gapfit.stagers import StagingError
from gapfit.stagers.credentials import Credentials

CHUNK = 1 << 20
TIMEOUT = 60.0  # seconds of silence from a server
_EXTRAS = ("xrootd", "s3", "rucio")  # stagers that need the extra of the same name


class Entry(Struct, frozen=True):
    """What a server says of a file or folder. None stands for what it does not say."""

    size: int | None = None
    version: str | None = None  # any text that changes when the content does. The same from `stat` and `read`
    checksum: str | None = None  # as `payload.files.checksum` returns it
    folder: bool = False
    mode: int | None = None  # permissions, where there are any
    unsettled: bool = False  # it changed so lately that it could change again and keep its version


class Reading(NamedTuple):
    entry: Entry  # of the whole file
    offset: int  # where the chunks start: as asked, or 0 if that cannot be done
    chunks: Iterator[bytes]  # of about CHUNK at most


class Upload(NamedTuple):
    """A local file. Take `chunks()` if you can, which shows progress and sums as it goes; else `path`."""

    path: str
    size: int
    chunks: Callable[[], Iterator[bytes]]  # each call starts again


def inside(folder: str, name: str) -> str:
    """As `below`, but refuses a name that would be cut short, and so take another file's place."""
    if "?" in name and STAGERS.get(scheme_of(folder).removeprefix(GFAL)) == "xrootd":
        raise StagingError(f"XRootD cannot spell the `?` in {name!r}: rename the file, or use davs://")
    return below(folder, name)


class Stager(ABC):
    # Whether `write` shows a file whole or not at all. If not, it is given a temporary name, and `rename` follows.
    atomic: ClassVar[bool] = False

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials

    @abstractmethod
    def stat(self, url: str) -> Entry:
        """With a checksum if the server has one: uploads are verified by it."""

    @abstractmethod
    def read(self, url: str, offset: int) -> AbstractContextManager[Reading]:
        """No `stat` comes first. A folder is an error."""

    @abstractmethod
    def write(self, url: str, upload: Upload) -> None:
        """Make missing folders, and replace what is there."""

    @abstractmethod
    def list(self, url: str) -> dict[str, bool]:
        """The plain names in a folder, each with whether it is a folder too. The caller distrusts them."""

    def member(self, folder: str, name: str) -> str:
        """The URL of a name that `list` gave."""
        return inside(folder, name)

    def make_folder(self, url: str) -> None:  # noqa: B027
        """For an output that is an empty folder, which most storage cannot hold."""

    def renames(self, url: str) -> bool:
        return not self.atomic

    def rename(self, url: str, to: str) -> None:
        """Within one folder, replacing what is there. Not needed if `atomic`."""
        raise NotImplementedError

    @abstractmethod
    def remove(self, url: str) -> None:
        """Only ever a file that we wrote, and that turned out bad."""


class Stagers:
    """Each is imported when first used, from the module that `payload.files.STAGERS` names, as its `STAGER`."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._made: dict[str, Stager] = {}
        self._lock = threading.Lock()

    def __getitem__(self, url: str) -> Stager:
        name = stager_name(url)
        with self._lock:
            if name not in self._made:
                try:
                    self._made[name] = importlib.import_module(f"gapfit.stagers.{name}").STAGER(self._credentials)
                except ModuleNotFoundError as error:
                    if name not in _EXTRAS:
                        raise
                    raise StagingError(f"that needs the module {error.name}: {how_to_install(name)}") from None
            return self._made[name]
