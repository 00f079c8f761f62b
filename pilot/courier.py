"""Rank 0's thread for the inbox and the journal, so that a slow file system never holds up the MPI loop."""

import contextlib
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from gapfit.payload.errors import GapfitError
from gapfit.pilot import sandbox, spool
from gapfit.pilot.records import HEARTBEAT, ORDERS, Answer, Bye, Credit, Hello, Order, Output, Stop

SYNC_INTERVAL = 0.2
FASTEST_POLL, SLOWEST_POLL = 0.004, 0.25


def _warn(text: str) -> None:
    with contextlib.suppress(OSError):  # the log is on the same full disk
        os.write(2, f"gapfit: {text}\n".encode())


class Link(ABC):
    """Rank 0's way to whoever gives it orders. All that may block happens in a thread."""

    def __init__(self, hello: Hello) -> None:
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when there are orders
        self.stalled = False  # results cannot be written, so no more should be made
        self._orders: queue.SimpleQueue[list[Order]] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[list[Answer]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[hello], daemon=True)
        self._thread.start()

    def orders(self) -> Iterator[Order]:
        os.eventfd_read(self.wakeup)
        while not self._orders.empty():
            yield from self._orders.get()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise GapfitError("rank 0 can no longer read its inbox or write its journal")

    def record(self, events: list[Answer]) -> None:
        self._events.put(events)

    def close(self, bye: Bye) -> None:
        self.record([bye])
        self._thread.join(timeout=60)

    @abstractmethod
    def _run(self, hello: Hello) -> None: ...

    def _deliver(self, orders: list[Order]) -> None:
        if orders:
            self._orders.put(orders)
            os.eventfd_write(self.wakeup, 1)

    def _collect(self, timeout: float | None) -> list[Answer]:
        try:
            events = self._events.get(timeout=timeout)
        except queue.Empty:
            return []
        while not self._events.empty():
            events += self._events.get()
        return events

    def _write_outputs(self, events: list[Answer]) -> list[Answer]:
        """Put what groups wrote in their sandboxes, let them write more, and return all else."""
        outputs = [event for event in events if isinstance(event, Output)]
        for output in outputs:
            if output.sandbox:
                sandbox.append(output.sandbox, output.stream, output.data)
        self._deliver([Credit(output.rank, len(output.data)) for output in outputs])
        return [event for event in events if not (isinstance(event, Output) and event.sandbox)] if outputs else events


class Courier(Link):
    def __init__(self, folder: str, hello: Hello) -> None:
        self._journal = f"{folder}/{spool.JOURNAL}"
        self._inbox = spool.Reader(f"{folder}/{spool.INBOX}", ORDERS)
        self._size = 0
        self._written_at = self._synced_at = 0.0
        if os.path.getsize(self._journal):
            raise FileExistsError("this pilot has already run once")
        super().__init__(hello)

    def _run(self, hello: Hello) -> None:
        # Hello is synced before the inbox is read. So a launcher that has synced an order, and then finds no Hello,
        # knows that the order will be seen before anything starts.
        self._write(spool.frame([hello]), sync=True)
        active_at = time.monotonic()
        while True:
            if self._fetch():
                active_at = time.monotonic()
            events = self._collect(min(max((time.monotonic() - active_at) / 2, FASTEST_POLL), SLOWEST_POLL))
            events = self._write_outputs(events)
            now, last = time.monotonic(), bool(events) and isinstance(events[-1], Bye)
            sync = last or now >= self._synced_at + SYNC_INTERVAL
            if events or now >= self._written_at + HEARTBEAT:
                self._write(spool.frame(events), sync=sync)
            elif sync and self._synced_at < self._written_at:
                self._write(b"", sync=True)
            if last:
                return
            if events:
                active_at = now

    def _fetch(self) -> bool:
        try:
            orders = self._inbox.read()
        except FileNotFoundError:  # the workspace was deleted
            orders = [Stop()]
        except OSError as error:
            _warn(f"cannot read the inbox: {error}")
            return False
        self._deliver(orders)
        return bool(orders)

    def _write(self, data: bytes, *, sync: bool) -> None:
        while True:
            try:
                spool.write_at(self._journal, self._size, data, sync=sync)
                break
            except FileNotFoundError:
                break
            except OSError as error:
                if not self.stalled:
                    _warn(f"cannot write the journal, and will keep trying: {error}")
                self.stalled = True
                time.sleep(1)
        self.stalled = False
        self._size += len(data)
        self._written_at = time.monotonic()
        if sync:
            self._synced_at = self._written_at
