"""The folder of fetched inputs, and the room in it. Any thread may call.

A copy is named `<source>.<version>`, both hashed, and has that name only once it is whole. So the folder is its own
index, and is sound whenever its owner is killed.
"""

import hashlib
import math
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from gapfit.payload.units import format_size
from gapfit.stagers import StagingError
from gapfit.stagers.meter import Meter

_SPARE = 64 << 20  # left free on the disk, for the store and the journals
DISK_FULL = "the workspace's disk is full"


def hashed(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:24]


class NoRoomError(StagingError):
    """Not now: what fills the cache is in use."""

    def __init__(self, cause: str, size: int) -> None:
        super().__init__(cause)
        self.size = size


class Copy(Struct, eq=False):
    source: str
    version: str
    path: str
    size: int
    # When the last look at its source began and ended, on this process's clock.
    began: float = -math.inf
    ended: float = -math.inf
    comparable: bool = True  # its source tells whether it has changed


def _measure(path: Path) -> int:
    return sum(it.stat().st_size for it in (path.rglob("*") if path.is_dir() else [path]) if it.is_file())


def _delete(path: str) -> None:
    if os.path.isdir(path):
        os.rename(path, gone := f"{path}.{os.urandom(4).hex()}.gone")  # or half a folder could keep its name
        shutil.rmtree(gone, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


class Cache:
    def __init__(
        self, folder: str, cap: int, owner: int, rank_of: Callable[[str], float], confirm: Callable[[], object]
    ) -> None:
        """A source can take the room of those with a higher `rank_of`. `confirm` raises if `owner` was replaced."""
        self.folder, self.cap, self.used = folder, cap, 0
        self.tight = False  # room has been short, so it is worth asking for sizes first
        self._suffix = f"{owner}.part"
        self._rank_of, self._confirm = rank_of, confirm
        self._lock = threading.RLock()
        self._copies: dict[str, Copy] = {}  # by path, least recently used first. Parts are among them
        self._latest: dict[str, Copy] = {}  # these three are by source
        self._parts: dict[str, Copy] = {}
        self._busy: dict[str, Meter] = {}
        self._pins: Counter[str] = Counter()
        os.makedirs(folder, exist_ok=True)
        for path in sorted(Path(folder).iterdir(), key=lambda path: path.lstat().st_mtime):
            source, version, *rest = [*path.name.split("."), ""]
            if rest == [""]:
                self._latest[source] = self._add(Copy(source, version, str(path), _measure(path)))
            elif path.suffix == ".part" and source not in self._parts:
                path = path.rename(self._part_path(source, version))
                self._parts[source] = self._add(Copy(source, version, str(path), _measure(path)))
            elif path.suffix in (".part", ".gone"):
                _delete(str(path))

    def latest(self, source: str) -> Copy | None:
        return self._latest.get(source)

    def part(self, source: str) -> Copy | None:
        return self._parts.get(source)

    def has(self, copy: Copy) -> bool:
        """Someone may have emptied the folder by hand."""
        with self._lock:
            if self._copies.get(copy.path) is copy and not os.path.exists(copy.path):
                self._remove(copy)
            return copy.path in self._copies

    def discard(self, copy: Copy) -> None:
        """It is no longer whole."""
        with self._lock:
            if self._copies.get(copy.path) is copy:
                self._remove(copy)

    def pin(self, paths: Iterable[str]) -> list[str]:
        """Keep them until `unpin`. If some are gone it returns those, and keeps none."""
        with self._lock:
            paths = list(paths)
            if gone := [path for path in paths if not (path in self._copies and self.has(self._copies[path]))]:
                return gone
            for path in paths:
                self._copies[path] = self._copies.pop(path)
            self._pins.update(paths)
            return []

    def unpin(self, paths: Iterable[str]) -> None:
        with self._lock:
            for path in paths:
                if (count := self._pins.pop(path, 0)) > 1:
                    self._pins[path] = count - 1

    def claim(self, source: str, version: str | None, size: int, meter: Meter) -> str:
        """Hold room for a download until `rest`, and say where it goes. A part of another version is dropped."""
        if size > self.cap:
            sizes = f"its {format_size(size)} do not fit the cache's {format_size(self.cap)}"
            raise StagingError(f"{sizes}: raise `cache_size` under [staging]")
        with self._lock:
            if (part := self._parts.get(source)) and version not in (None, part.version):
                self._remove(part)
                part = None
            self._busy[source] = meter
            if (more := size - (part.size if part else 0)) > 0:
                self._make_room(source, more, size)
            if part is None:
                if not os.path.isdir(self.folder):
                    os.makedirs(self.folder, exist_ok=True)
                part = self._parts[source] = self._add(Copy(source, version or "", self._part_path(source, version), 0))
            self._resize(part, max(size, part.size))
            return part.path

    def commit(self, source: str, size: int, *, comparable: bool) -> Copy:
        """Its part is whole and checked."""
        self._confirm()
        with self._lock:
            part = self._parts[source]
            version = part.version if comparable else hashed(os.urandom(16))
            copy = Copy(source, version, f"{self.folder}/{source}.{version}", size, comparable=comparable)
            if same := self._copies.get(copy.path):  # the source has gone back to a version that is still in use
                copy = same
                self._remove(part)
            else:
                os.rename(part.path, copy.path)
                self._add(copy)
                self._forget(part)
            if (old := self._latest.get(source)) and old is not copy and old.path not in self._pins:
                self._remove(old)
            self._latest[source] = copy
            return copy

    def rest(self, source: str) -> None:
        """Its download has stopped. What there is of it stays for a later one, unless the room is needed."""
        with self._lock:
            self._busy.pop(source, None)
            if part := self._parts.get(source):
                self._resize(part, _measure(Path(part.path)))
                if not part.size:
                    self._remove(part)

    def relieve(self, source: str) -> None:
        """The disk has filled up under this source's download. The store needs room more than we do."""
        with self._lock:
            spare = [it for it in self._copies.values() if self._standing(it) == math.inf]
            for copy in {*spare, *filter(None, [self._parts.get(source)])}:
                self._remove(copy)

    def leaves_room_for(self, size: int) -> bool:
        """Whether the disk can take this much beside the cache, which gives up what nobody waits for."""
        with self._lock:
            return self._evict(size - self._free(), math.nextafter(math.inf, 0))

    def _make_room(self, source: str, more: int, size: int) -> None:
        over, short = self.used + more - self.cap, more - self._free()
        self.tight = self.tight or max(over, short) > 0
        if not self._evict(max(over, short), self._rank_of(source)):
            raise NoRoomError(DISK_FULL if short > 0 else "the cache is full of inputs that are in use", size)

    def _free(self) -> int:
        try:
            disk = shutil.disk_usage(self.folder)
        except FileNotFoundError:
            disk = shutil.disk_usage(os.path.dirname(self.folder))
        coming = sum(max(self._parts[it].size - meter.done, 0) for it, meter in self._busy.items() if it in self._parts)
        return disk.free - coming - min(_SPARE, disk.total // 8)

    def _standing(self, copy: Copy) -> float:
        """The lower, the more it is needed."""
        is_part = self._parts.get(copy.source) is copy
        if copy.path in self._pins or (is_part and copy.source in self._busy):
            return -math.inf
        return self._rank_of(copy.source) if is_part or self._latest.get(copy.source) is copy else math.inf

    def _evict(self, amount: int, rank: float) -> bool:
        """All of it or nothing: first what nobody waits for, then what is needed last."""
        victims, wanted = [], []
        for copy in self._copies.values():
            if amount <= 0:
                break
            if (standing := self._standing(copy)) == math.inf:
                victims.append(copy)
                amount -= copy.size
            elif standing > rank:
                wanted.append((standing, copy))
        wanted.sort(key=lambda entry: entry[0])
        while amount > 0 and wanted:
            victims.append(wanted.pop()[1])
            amount -= victims[-1].size
        if victims and amount <= 0:
            self._confirm()
            for copy in victims:
                self._remove(copy)
        return amount <= 0

    def _part_path(self, source: str, version: str | None) -> str:
        return f"{self.folder}/{source}.{version or ''}.{self._suffix}"

    def _add(self, copy: Copy) -> Copy:
        self._copies[copy.path] = copy
        self.used += copy.size
        return copy

    def _resize(self, copy: Copy, size: int) -> None:
        self.used += size - copy.size
        copy.size = size

    def _remove(self, copy: Copy) -> None:
        _delete(copy.path)
        self._forget(copy)

    def _forget(self, copy: Copy) -> None:
        self.used -= self._copies.pop(copy.path).size
        for index in (self._latest, self._parts):
            if index.get(copy.source) is copy:
                del index[copy.source]
