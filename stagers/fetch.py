"""Bring one input, a file or a folder, to where a compute node can copy it."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

lazy import tenacity  # not before a fault: loading it and setting it up weigh on small files

from gapfit.payload.files import Input, is_folder, scheme_of
from gapfit.stagers import FullError, PassingError, StagingError
from gapfit.stagers.base import Entry, Reading, Stager, Stagers
from gapfit.stagers.cache import DISK_FULL, Cache, Copy, hashed
from gapfit.stagers.download import receive, size_on_disk
from gapfit.stagers.local import translate
from gapfit.stagers.meter import Meter

_DEEPEST = 32


def source_of(item: Input) -> str:
    return hashed((item.url, item.checksum))


def _walk(stager: Stager, url: str, above: str = "") -> Iterable[tuple[str, str | None]]:
    """The relative names below a folder, with the URLs of those that are files."""
    if above.count("/") > _DEEPEST:
        raise StagingError(f"it has folders more than {_DEEPEST} deep, or a link that leads in a circle")
    for name, folder in sorted(stager.list(url).items()):
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise StagingError(f"its listing holds {name!r}, which is not the name of a file")
        yield above + name, None if folder else stager.member(url, name)
        if folder:
            yield from _walk(stager, stager.member(url, f"{name}/"), f"{above}{name}/")


def _while_advancing[T](call: Callable[[], T], meter: Meter) -> T:
    furthest = 0

    def advanced(error: BaseException) -> bool:
        nonlocal furthest
        before, furthest = furthest, meter.done
        return type(error) is PassingError and furthest > before

    try:
        return call()
    except PassingError as error:
        if not advanced(error):
            raise
    return tenacity.Retrying(retry=tenacity.retry_if_exception(advanced))(call)


class Fetcher:
    def __init__(self, stagers: Stagers, cache: Cache, helpers: int) -> None:
        """`helpers` is how many more threads all the folders together may use."""
        self._stagers, self._cache = stagers, cache
        self._helpers = threading.Semaphore(helpers)
        self._workspace = Path(cache.folder).parent

    def fetch(self, item: Input, meter: Meter) -> Copy:
        """One try, which goes on for as long as it gets further. A path that needs no copy has no source."""
        began, stager, source = time.monotonic(), self._stagers[item.url], source_of(item)
        entry = None if scheme_of(item.url) else stager.stat(item.url)
        if entry and not item.checksum and self._is_near(item.url):
            return Copy("", "", os.path.realpath(item.url), 0, began)
        fetch = self._folder if (entry.folder if entry else is_folder(item.url)) else self._file
        try:
            copy = _while_advancing(partial(fetch, stager, item, source, meter), meter)
        except OSError as error:
            if isinstance(translate(error), FullError):
                self._cache.relieve(source)
                raise FullError(f"{DISK_FULL}: {error.strerror}") from None
            raise
        copy.began, copy.ended = began, time.monotonic()
        return copy

    def _is_near(self, path: str) -> bool:
        """Compute nodes see the workspace's file system."""
        if self._workspace.is_relative_to(os.path.realpath(path)):
            raise StagingError("it holds the workspace, which cannot be copied into itself")
        return os.stat(path).st_dev == self._workspace.stat().st_dev

    def _unchanged(self, source: str, version: str) -> Copy | None:
        copy = self._cache.latest(source)
        return copy if copy and copy.version == version and self._cache.has(copy) else None

    def _file(self, stager: Stager, item: Input, source: str, meter: Meter) -> Copy:
        cache, meter.done = self._cache, 0

        def version(entry: Entry) -> str:
            """With a checksum there is only one content that counts, however the source has changed."""
            return hashed(item.checksum or entry.version or os.urandom(16))

        if cache.latest(source) or (cache.tight and not cache.part(source)):
            entry = stager.stat(item.url)
            if copy := self._unchanged(source, version(entry)):
                return copy
            cache.claim(source, version(entry), entry.size or 0, meter)
        # One byte back, so that there is something to ask for even if all of it had arrived.
        part = cache.part(source)
        offset = max(size_on_disk(part.path) - 1, 0) if part and not os.path.isdir(part.path) else 0
        while True:
            with stager.read(item.url, offset) as reading:
                entry, meter.size = reading.entry, reading.entry.size
                path = cache.claim(source, version(entry), entry.size or 0, meter)
                if reading.offset > size_on_disk(path):  # the source has changed, so the part was dropped
                    offset = 0
                    continue
                size = receive(reading, path, item.checksum, meter, lambda it: cache.claim(source, None, it, meter))
            comparable = bool(item.checksum or (entry.version and not entry.unsettled))
            return cache.commit(source, size, comparable=comparable)

    def _folder(self, stager: Stager, item: Input, source: str, meter: Meter) -> Copy:
        cache, meter.done = self._cache, 0
        members = dict(_walk(stager, item.url))
        urls = {name: url for name, url in members.items() if url}
        entries = self._for_each(urls, lambda name: stager.stat(urls[name]))
        known = all(entry.version for entry in entries.values())
        version = hashed(
            [(name, name in urls and entries[name].version) for name in members] if known else os.urandom(16)
        )
        if copy := self._unchanged(source, version):
            # A scratch file system's purge takes old files and leaves their folders.
            if all(os.path.exists(f"{copy.path}/{name}") for name in members):
                return copy
            cache.discard(copy)
        meter.size = sum(entry.size or 0 for entry in entries.values())
        root = cache.claim(source, version, meter.size, meter)
        for name in ("", *(name for name in members if name not in urls)):
            os.makedirs(f"{root}/{name}", exist_ok=True)

        def get(name: str) -> int:
            entry, have = entries[name], size_on_disk(path := f"{root}/{name}")
            if have and have == entry.size:
                return receive(Reading(entry, have, iter(())), path, None, meter, lambda _: None)
            with stager.read(urls[name], have if entry.size else 0) as reading:
                if reading.entry.version != entry.version:
                    raise PassingError("it changed while it was read")
                return receive(reading, path, None, meter, lambda _: cache.claim(source, None, meter.done, meter))

        size = sum(self._for_each(urls, get).values())
        return cache.commit(source, size, comparable=known and not any(it.unsettled for it in entries.values()))

    def _for_each[T](self, names: Iterable[str], call: Callable[[str], T]) -> dict[str, T]:
        """In this thread, and in any helpers that are free. It stops at the first fault."""
        left, results, faults = deque(names), dict[str, T](), list[Exception]()

        def work() -> None:
            while not faults:
                try:
                    name = left.popleft()
                except IndexError:
                    return
                try:
                    results[name] = call(name)
                except Exception as error:
                    error.add_note(name)
                    faults.append(error)

        threads: list[threading.Thread] = []
        while len(threads) < len(left) - 1 and self._helpers.acquire(blocking=False):
            threads.append(threading.Thread(target=work, daemon=True))
            threads[-1].start()
        work()
        for thread in threads:
            thread.join()
            self._helpers.release()
        if faults:
            raise faults[0]
        return results
