"""What a transfer and the thread that started it tell each other."""

import threading

from gapfit.stagers import StagingError


class Meter:
    def __init__(self) -> None:
        self.size: int | None = None
        self.done = 0
        self.cancelled = False
        self._lock = threading.Lock()  # the files of a folder share one

    def add(self, count: int) -> None:
        if self.cancelled:
            raise StagingError("it is no longer wanted")
        with self._lock:
            self.done += count
