"""A direct pilot's link to its caller: orders on rank 0's standard input, and answers on its standard output."""

import contextlib
import os
import threading

from gapfit.pilot import spool
from gapfit.pilot.courier import Link
from gapfit.pilot.records import ORDERS, Bye, Hello, Stop, Taken


class Tether(Link):
    def _run(self, hello: Hello) -> None:
        self.record([hello])
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            answers = self._collect(None)
            # srun holds back what does not end a line.
            data = memoryview(spool.frame(self._write_outputs(answers)) + b"\n")
            with contextlib.suppress(BrokenPipeError):  # the caller has gone, and its pilot is stopping
                while data:
                    data = data[os.write(1, data) :]
            if any(isinstance(answer, Bye) for answer in answers):
                return

    def _listen(self) -> None:
        stream = spool.Stream(ORDERS)
        try:
            while data := os.read(0, 1 << 16):
                self._deliver(stream.take(data))
                self.record([Taken(len(data))])
        finally:
            self._deliver([Stop()])
