"""Gets the inputs that payloads need into the cache: each source once, the most urgent first, as room allows."""

import math
import time
from collections.abc import Callable
from functools import partial

from gapfit.launcher.pilots.lanes import Lanes, Transfer
from gapfit.payload.files import Input, masked, parent_and_name, scheme_of
from gapfit.payload.units import format_size
from gapfit.stagers import StagingError
from gapfit.stagers.base import Stagers
from gapfit.stagers.cache import Cache, Copy, NoRoomError
from gapfit.stagers.fetch import Fetcher, source_of

TRUSTED_FOR = 10.0  # a look at a remote source serves all who ask this soon after it
FAILED_FOR = 60.0


class Need:
    """The inputs of one payload."""

    def __init__(self, number: int, inputs: list[Input], rank: float) -> None:
        self.id, self.inputs, self.rank = number, inputs, rank
        self.sources = {source_of(item): item for item in inputs}
        self.since = 0.0  # a look at a source that began earlier does not count
        self.copies: dict[str, Copy] = {}
        self.missing: set[str] = set()
        self.error: str | None = None


class Supply:
    def __init__(self, lanes: Lanes, stagers: Stagers, open_cache: Callable[..., Cache], helpers: int) -> None:
        self.cache = open_cache(self._rank_of)
        self.settled: dict[Need, None] = {}  # those that have all, or an error
        self.transfers: dict[str, Transfer] = {}  # these four are by source
        self.cramped: dict[str, NoRoomError] = {}
        self._wanted: dict[str, dict[Need, None]] = {}
        self._failed: dict[str, tuple[float, float, str]] = {}
        self._lanes, self._fetcher = lanes, Fetcher(stagers, self.cache, helpers)

    def want(self, need: Need, since: float, *, remote_only: bool = False) -> None:
        need.since, need.error, need.copies, need.missing = since, None, {}, set()
        self.settled.pop(need, None)
        for source, item in need.sources.items():
            if scheme_of(item.url) or not remote_only:
                self._wanted.setdefault(source, {})[need] = None
                self.want_again(need, source)
        if need.error or not need.missing:
            self.settled[need] = None

    def want_again(self, need: Need, source: str) -> None:
        item, copy, now = need.sources[source], self.cache.latest(source), time.monotonic()
        began, ended, error = self._failed.get(source, (0.0, -math.inf, ""))
        is_recent = copy and copy.began >= need.since and (now < copy.ended + TRUSTED_FOR or not copy.comparable)
        if copy and (item.checksum or (is_recent and scheme_of(item.url))):
            need.copies[source] = copy
        elif began >= need.since and now < ended + FAILED_FOR:
            need.error = error
        else:
            need.missing.add(source)
            if (transfer := self.transfers.get(source)) is None:
                self._begin(source, item, need.rank)
            elif need.rank < transfer.rank:
                transfer.rank = need.rank
                if transfer.ticket:
                    self._lanes.add(transfer)

    def drop(self, need: Need) -> None:
        self.settled.pop(need, None)
        for source in need.sources:
            if need in (wanting := self._wanted.get(source, {})):
                del wanting[need]
                if not wanting:
                    del self._wanted[source]
                    if transfer := self.transfers.get(source):
                        self._lanes.cancel(transfer)

    def distrust(self, url: str) -> None:
        """We have just written there, which also changes the folders above it."""
        self._failed.pop(source := source_of(Input(url, "")), None)
        if copy := self.cache.latest(source):
            copy.began = -math.inf
        if scheme_of(url) and len(folder := parent_and_name(url)[0]) < len(url):
            self.distrust(folder)

    def review(self) -> None:
        """Start what now has room, in order, so that a large input is not passed over for ever."""
        self._failed = {it: entry for it, entry in self._failed.items() if time.monotonic() < entry[1] + FAILED_FOR}
        for source in sorted(self.cramped, key=lambda source: self.transfers[source].rank):
            transfer, size = self.transfers[source], self.cramped[source].size
            try:
                self.cache.claim(source, None, size, transfer.meter)
            except NoRoomError as error:
                self.cache.rest(source)
                transfer.fault = str(error)
                for need in self._wanted[source]:
                    self._refuse_if_too_large(need, source, size)
                return
            del self.cramped[source]
            self._lanes.add(transfer)

    def _refuse_if_too_large(self, need: Need, source: str, size: int) -> None:
        if size + sum(copy.size for it, copy in need.copies.items() if it != source) > self.cache.cap:
            cause = f"its inputs together do not fit the cache's {format_size(self.cache.cap)}"
            need.error, self.settled[need] = f"{cause}: raise `cache_size` under [staging]", None

    def _rank_of(self, source: str) -> float:
        """Called from any thread."""
        return min((need.rank for need in list(self._wanted.get(source, ()))), default=math.inf)

    def _begin(self, source: str, item: Input, rank: float) -> None:
        transfer = Transfer(item.url, rank, partial(self._fetcher.fetch, item), partial(self._ended, source, item))
        self.transfers[source] = transfer
        self._lanes.add(transfer)

    def _ended(self, source: str, item: Input, result: Copy | StagingError) -> None:
        transfer = self.transfers[source]
        self.cache.rest(source)
        self.cramped.pop(source, None)
        if isinstance(result, NoRoomError) and not transfer.meter.cancelled:
            self.cramped[source], transfer.fault, transfer.meter.size = result, str(result), result.size
            return
        del self.transfers[source]
        error = f"cannot read its input {masked(item.url)}: {result}" if isinstance(result, StagingError) else None
        if error and scheme_of(item.url) and not transfer.meter.cancelled:
            self._failed[source] = transfer.born, time.monotonic(), error
        for need in [need for need in self._wanted.get(source, ()) if source in need.missing]:
            need.missing.remove(source)
            if isinstance(result, Copy) and (result.began >= need.since or item.checksum):
                need.copies[source] = result
            elif error and not transfer.meter.cancelled:
                need.error = error
            else:
                self.want_again(need, source)
            if need.error or not need.missing:
                self.settled[need] = None
