"""Slow calls, run beside the owner's loop."""

import queue
import threading
from collections.abc import Callable
from functools import partial

from gapfit.payload.errors import GapfitError
from gapfit.workspace.lease import DeposedError


def _reraise(error: BaseException) -> None:
    raise error


class Pool:
    """Its threads never keep the process alive, as an executor's would in the middle of a long copy."""

    def __init__(self, size: int, wakeup: threading.Event) -> None:
        self.pending = 0
        self._size = size
        self._threads = 0
        self._wakeup = wakeup
        self._closed = False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def start[T](self, call: Callable[[], T], then: Callable[[T | GapfitError], None]) -> None:
        """`then` gets the result or the error, in the thread that calls `finish`."""

        def run() -> None:
            try:
                self._results.put(partial(then, call()))
            except Exception as error:
                if isinstance(error, GapfitError) and not isinstance(error, DeposedError):
                    self._results.put(partial(then, error))
                else:
                    self._results.put(partial(_reraise, error))
            self._wakeup.set()

        self.pending += 1
        self._calls.put(run)
        if self._threads < min(self.pending, self._size):
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()

    def finish(self) -> None:
        while not self._results.empty():
            self.pending -= 1
            self._results.get()()

    def close(self) -> None:
        self._closed = True
        for _ in range(self._threads):
            self._calls.put(None)

    def _work(self) -> None:
        while (call := self._calls.get()) and not self._closed:
            call()
