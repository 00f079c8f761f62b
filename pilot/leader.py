"""Rank 0's second job: joins the dispatcher to the inbox, the journal and the clock."""

import math
import os
import time
from collections.abc import Iterator

import msgspec

from gapfit.pilot.courier import Courier
from gapfit.pilot.dispatch import Dispatcher
from gapfit.pilot.grant import Grant
from gapfit.pilot.records import Beat, Bye, Deadline, Drain, Hello, Report, Stop
from gapfit.pilot.tether import Tether

IDLE_LIMIT = 30.0  # a live launcher ends an idle pilot at once; this is for when there is none
_REPORTS = msgspec.msgpack.Decoder(Report)


def _monotonic(epoch: float) -> float:
    return epoch - time.time() + time.monotonic()


class Leader:
    def __init__(self, folder: str, hello: Hello, grant: Grant) -> None:
        """A `tied` pilot stops when its standard input closes, which is when its starter ends, however it does."""
        self._courier = Tether(hello) if grant.direct else Courier(folder, hello)
        self._tied = grant.tied or grant.direct
        self._busy_at = time.monotonic()
        self._beat_due = math.inf
        deadline = None if hello.deadline is None else _monotonic(hello.deadline)
        self._dispatcher = Dispatcher(hello.cores, deadline, hello.hosts, list(map(len, hello.gpus)), hello.memory)
        self.descriptors = [self._courier.wakeup, *([0] if grant.tied else [])]

    @property
    def done(self) -> bool:
        return self._dispatcher.done

    def step(self, readable: list[int], reports: list[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Yields a message for each worker that has new orders."""
        dispatcher, now = self._dispatcher, time.monotonic()
        for rank, message in reports:
            dispatcher.hear(rank, _REPORTS.decode(message), now)
        if self._courier.wakeup in readable:
            for order in self._courier.orders():
                match order:
                    case Beat(limit):
                        self._beat_due = now + limit
                    case Deadline(epoch):
                        dispatcher.shorten(_monotonic(epoch))
                    case _:
                        dispatcher.obey(order)
        if now > self._beat_due:
            self._beat_due = math.inf
            dispatcher.orphan()
        if 0 in readable and not os.read(0, 4096):
            self.descriptors.remove(0)
            dispatcher.obey(Stop())
        if self._tied or self._courier.stalled or not dispatcher.idle:
            self._busy_at = now
        if now > self._busy_at + IDLE_LIMIT:
            dispatcher.obey(Drain())
        self._courier.check()
        dispatcher.advance(now, hold=self._courier.stalled)
        if dispatcher.events:
            self._courier.record(dispatcher.events[:])
            dispatcher.events.clear()
        while dispatcher.orders:
            rank, orders = dispatcher.orders.popitem()
            yield rank, msgspec.msgpack.encode(orders)

    def close(self) -> None:
        self._courier.close(Bye(time.time(), self._dispatcher.fault))
