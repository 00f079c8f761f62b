"""Watch what each rank takes, with all its descendants, and tell why one was killed."""

import contextlib
import signal
import time
from collections.abc import Collection

lazy import psutil

from gapfit.payload.states import Outcome
from gapfit.pilot import cgroup
from gapfit.pilot.attempt import Attempt, describe_exit
from gapfit.pilot.trees import Forest, Tree

FASTEST, SLOWEST = 0.2, 5.0  # seconds between looks
_CLAIM_TIME = 30.0  # a kill that ended no rank by then is not blamed for a later SIGKILL
_SHARE, _SHARE_WITH_LIMITS = 0.01, 0.05  # of a core, that looking may take


def _size(pids: list[int], *, exact: bool) -> int:
    """The exact size counts a shared page once, and takes far longer to find."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            try:
                total += process.memory_full_info().pss if exact else process.memory_info().rss
            except psutil.AccessDenied:  # a setuid program shows only its rough size
                total += process.memory_info().rss
    return total


def _outgrown(attempt: Attempt, size: int) -> str:
    return (
        f"out of memory: it took {size / 2**20:.0f} MiB, and its `memory` is {attempt.payload.memory / 2**20:.0f} MiB"
    )


class MemoryWatch:
    def __init__(self, forest: Forest) -> None:
        self.due = 0.0
        self._forest = forest
        self._cost = 0.0  # CPU seconds of the last look
        self._kills = self._counted = cgroup.oom_kills()  # those that are accounted for, and those at the last count
        self._guesses = 0  # further kills, that were taken for the cause of a failure
        self._counted_at = time.monotonic()

    def look(self, attempts: Collection[Attempt], now: float) -> None:
        began = time.process_time()
        self._forest.find_strays()
        for attempt in list(attempts):
            limit = attempt.payload.memory * attempt.payload.leeway
            if not limit and attempt.clock > now - FASTEST:  # most that are so young will be gone before the next look
                continue
            for pids in attempt.families():
                size = _size(pids, exact=False)
                if (len(pids) > 1 and size > attempt.peak) or 0 < limit < size:
                    size = _size(pids, exact=True)
                attempt.peak = max(attempt.peak, size)
                if 0 < limit < size:
                    attempt.deliver(signal.SIGKILL)  # in a grace it would go on growing
                    attempt.end(Outcome.FAILED, _outgrown(attempt, size))
                    break
        if now > self._counted_at + _CLAIM_TIME:
            self._guesses = max(self._guesses - max(self._counted - self._kills, 0), 0)
            self._kills = max(self._kills, self._counted)
            self._counted, self._counted_at = cgroup.oom_kills(), now
        # One dear look, such as that which loads psutil, must not put off the next.
        last, self._cost = self._cost, time.process_time() - began
        share = _SHARE_WITH_LIMITS if any(attempt.payload.memory for attempt in attempts) else _SHARE
        self.due = now + min(max(FASTEST, min(last, self._cost) / share), SLOWEST)

    def explain(self, attempt: Attempt, tree: Tree, *, company: bool) -> None:
        """End it with the right reason, if this rank failed because the kernel killed for lack of memory.

        The kernel only counts its kills. So if the rank did not die of SIGKILL, one that nothing else accounts for
        is taken to have hit a child of its. That is a guess, so it can only earn the payload another run.
        """
        killed = describe_exit(tree.status or 0)[0] == 128 + signal.SIGKILL
        if not (killed or (company and tree in attempt.trees and not attempt.error)):
            return
        if cgroup.oom_kills() <= self._kills + (0 if killed else self._guesses):
            return
        self._kills, self._guesses = self._kills + killed, self._guesses + (not killed)
        if 0 < attempt.payload.memory * attempt.payload.leeway < tree.peak:
            attempt.end(Outcome.FAILED, _outgrown(attempt, tree.peak))
        elif not killed:
            attempt.end(Outcome.CROWDED, "cut short: it failed as its node ran out of memory")
        elif company:
            attempt.end(Outcome.CROWDED, "cut short: the kernel killed it, as it and its neighbours ran out of memory")
        else:
            attempt.end(Outcome.FAILED, "out of memory: the kernel killed it, though it had its node to itself")
