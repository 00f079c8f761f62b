"""The transfers of one direction: a queue for each host, a bounded pool, and back-off that holds no thread."""

import heapq
import itertools
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gapfit.launcher.pilots.warden import Warden
from gapfit.launcher.settings import StagingSettings
from gapfit.launcher.threads import Pool
from gapfit.payload.errors import GapfitError
from gapfit.payload.files import masked, scheme_of
from gapfit.payload.units import plural
from gapfit.stagers import CorruptError, CredentialError, FullError, PassingError, StagingError
from gapfit.stagers.local import translate
from gapfit.stagers.meter import Meter
from gapfit.workspace.owner import Owner

FIRST_WAIT, LONGEST_WAIT, LONGEST_ASKED = 0.5, 30.0, 600.0


def host_of(url: str) -> str:
    """Empty for a path. Rucio's names have none, and share a queue."""
    scheme = scheme_of(url)
    return scheme if scheme in ("", "rucio") else url.split("/")[2]


class Transfer:
    def __init__(self, url: str, rank: float, call: Callable[[Meter], Any], then: Callable[[Any], None]) -> None:
        """`then` gets the result, or the StagingError that ended it. It is called even after `cancel`."""
        self.url, self.host, self.rank, self.call, self.then = url, host_of(url), rank, call, then
        self.meter = Meter()
        self.born = time.monotonic()
        self.patience = math.inf  # if it has less than the settings give
        self.fault: str | None = None  # why it waits to be tried again
        self.ticket = 0  # of its place in a queue; 0: it is in none
        self.faults, self.failing_since, self.furthest = 0, 0.0, 0  # since it last got further
        self.corrupt = False
        self.refused_in = -1

    def attempt(self) -> Any:
        try:
            return self.call(self.meter)
        except Exception as error:
            if isinstance(error, GapfitError) and not isinstance(error, StagingError):
                raise
            # Whatever a library makes of a strange server, it concerns this transfer alone.
            fault = translate(error) if isinstance(error, OSError) else error
            fault = fault if isinstance(fault, StagingError) else StagingError(f"{type(error).__name__}: {error}")
            fault.args = (masked(": ".join([*getattr(error, "__notes__", ()), str(fault)])),)
            return fault


class Lanes:
    def __init__(self, owner: Owner, settings: StagingSettings, warden: Warden) -> None:
        self.running: dict[Transfer, None] = {}
        self._settings, self._warden = settings, warden
        self._pool = Pool(settings.transfers, owner.wakeup)
        self.share = settings.transfers - settings.transfers // 4  # of one host, so that a silent one stops no other
        self._queues: defaultdict[str, list[tuple[float, int, Transfer]]] = defaultdict(list)
        self._resting: list[tuple[float, int, Transfer]] = []
        self._load: Counter[str] = Counter()
        self._tickets = itertools.count(1)

    def add(self, transfer: Transfer) -> None:
        """Also to move up one that is queued, after lowering its rank."""
        transfer.ticket = next(self._tickets)
        heapq.heappush(self._queues[transfer.host], (transfer.rank, transfer.ticket, transfer))

    def cancel(self, transfer: Transfer) -> None:
        transfer.meter.cancelled = True
        if transfer not in self.running:
            transfer.ticket = 0
            transfer.then(StagingError("it is no longer wanted"))

    def delayed(self) -> Iterator[Transfer]:
        return (transfer for _, _, transfer in self._resting if not transfer.meter.cancelled)

    def waited(self, host: str) -> float:
        """For how long the next in a host's queue has been there."""
        queue = self._queues.get(host)
        return time.monotonic() - queue[0][2].born if queue else 0.0

    def collect(self) -> None:
        self._pool.finish()

    def start(self) -> None:
        while self._resting and self._resting[0][0] <= time.monotonic():
            if not (transfer := heapq.heappop(self._resting)[2]).meter.cancelled:
                self.add(transfer)
        while len(self.running) < self._settings.transfers:
            hosts = (it for it in self._queues if self._load[it] < self.share and not (it and self._warden.bars))
            if (host := min(hosts, key=self._load.__getitem__, default=None)) is None:
                return
            _, ticket, transfer = heapq.heappop(self._queues[host])
            if not self._queues[host]:
                del self._queues[host]
            if ticket == transfer.ticket:
                transfer.ticket, self.running[transfer] = 0, None
                self._load[host] += 1
                self._pool.start(transfer.attempt, partial(self._ended, transfer))

    def close(self) -> None:
        self._pool.close()
        for transfer in self.running:
            transfer.meter.cancelled = True

    def _ended(self, transfer: Transfer, result: object) -> None:
        del self.running[transfer]
        self._load[transfer.host] -= 1
        retry = isinstance(result, StagingError) and not transfer.meter.cancelled
        if retry and (wait := self._wait(transfer, result)) is not None:
            transfer.fault = str(result)
            heapq.heappush(self._resting, (time.monotonic() + wait, next(self._tickets), transfer))
        else:
            transfer.then(result)

    def _wait(self, transfer: Transfer, error: object) -> float | None:
        """None if it is not to be tried again."""
        if isinstance(error, CredentialError):
            # Refused twice, with credentials that looked good all the while: waiting will not mend that.
            again, transfer.refused_in = transfer.refused_in == self._warden.era, self._warden.era
            self._warden.doubt()
            return None if again else 0.0
        if isinstance(error, CorruptError):
            again, transfer.corrupt = transfer.corrupt, True
            return None if again else 0.0
        if not isinstance(error, PassingError):
            return None
        now, full = time.monotonic(), isinstance(error, FullError)
        if not transfer.faults or (transfer.meter.done > transfer.furthest and not full):
            transfer.faults, transfer.failing_since, transfer.furthest = 0, now, transfer.meter.done
        if full or self._warden.problem:
            transfer.failing_since = now
        transfer.faults += 1
        if (left := transfer.failing_since + min(self._settings.patience, transfer.patience) - now) <= 0 and not full:
            error.args = (f"{error} (tried {plural(transfer.faults, 'time')})",)
            return None
        wait = min(FIRST_WAIT * 2 ** min(transfer.faults - 1, 10), LONGEST_WAIT) * random.uniform(0.75, 1.25)
        return max(wait if full else min(wait, left), min(error.wait, LONGEST_ASKED))
