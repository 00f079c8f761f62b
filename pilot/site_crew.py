"""One worker's share of a group that the site's launcher starts.

The worker of rank 0 runs the launcher. The ranks need not be below any guardian, so each worker finds its own by
their environment, to signal them, weigh them, and see that they are gone.
"""

import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import psutil

from gapfit.payload.states import Outcome
from gapfit.pilot import site_mpi, trees
from gapfit.pilot.crew import Crew
from gapfit.pilot.endings import GRACE
from gapfit.pilot.node import Berth
from gapfit.pilot.pmi import Pairs
from gapfit.pilot.records import Finished
from gapfit.pilot.shared_memory import free_mapped
from gapfit.pilot.spawn import Step

# No signal tells of the end of a process that is not a child, so it is looked for: seldom, until the group is ending.
_SLOW_POLL, _FAST_POLL = 2.0, 0.1


class _Alarm(NamedTuple):
    out_of_time: Callable[[], None]


class SiteCrew(Crew):
    _due = math.inf  # when its ranks get SIGKILL
    _warned = False  # they have had SIGTERM

    def families(self) -> list[list[int]]:
        return list(self._find().values())

    def deliver(self, number: int) -> None:
        """Not through the launcher, which would stop or die of many signals."""
        for pids in self.families():
            trees.signal_each(pids, number)

    def cut(self, outcome: Outcome, reason: str, longest: float = math.inf) -> None:
        if checkpoint := self.payload.checkpoint:
            self._due = min(self._due, time.monotonic() + min(checkpoint.grace, longest))
        super().cut(outcome, reason, longest)
        self._settle()

    def result(self) -> Finished:
        self.node.limits.pop(_Alarm(self._patrol), None)
        result = super().result()
        result.exits = [None] * len(self._ranks)
        return result

    @property
    def _closing(self) -> bool:
        return bool(self._released or self.verdict or self.error)

    @property
    def _waits_for_all(self) -> bool:
        return True

    def _find(self) -> dict[str, list[int]]:
        """The processes of each of its ranks, by the pid that the rank had."""
        found, ranks = defaultdict(list), set(map(str, self._ranks))
        for process in psutil.process_iter(["environ"]) if self.commanding else ():
            env = process.info["environ"] or {}
            if env.get("GAPFIT_SANDBOX") == self.sandbox and env.get("GAPFIT_RANK") in ranks:
                found[env.get(site_mpi.ROOT, "")].append(process.pid)
        return {root: list(dict.fromkeys(trees.family(pids))) for root, pids in found.items()}

    def _patrol(self) -> None:
        self.node.limits[_Alarm(self._patrol)] = time.monotonic() + _SLOW_POLL
        if self._closing:
            self._settle()
            return
        for root, pids in self._find().items():
            if root.isdecimal() and not psutil.pid_exists(int(root)):
                trees.signal_each(pids, signal.SIGKILL)  # the launcher would wait for them to close their streams

    def _ask(self, number: int, due: float) -> list[bool]:
        for tree in self.trees:
            self.node.endings.graces[tree] = due + GRACE  # the launcher ends by itself, after its ranks
        return [trees.ask(pids, number) for pids in self.families()]

    def _describe(self, rank: int, step: Step, berth: Berth) -> Pairs:
        stdin = self.payload.stdin if self._reads(rank) else None
        line = site_mpi.rank_line(step, self.origin.env, self.node.cpus_of(berth))
        return {str(rank): site_mpi.as_text(line + site_mpi.redirection(self.payload, rank, stdin, self.sandbox))}

    def _start_ranks(self, steps: list[Step], lines: Pairs) -> list[int]:
        self._patrol()
        if self._leads:
            os.makedirs(self.sandbox, exist_ok=True)
            script = site_mpi.write_script(self.sandbox, self.origin.env, lines)
            step = site_mpi.launcher_step(self.payload, self.base, steps[0].cwd, self._hosts, script)
            with self._plumbing.connect(None, False) as streams:
                self.trees[self.node.start(self, step, streams, set())] = 0
        return []

    def _rank_ended(self, rank: int, code: int, error: str | None) -> None:
        self._exits[rank] = code
        self.fail(code, f"{self.payload.launcher[0]}: {error}") if error else self._settle()

    def _wind_up(self) -> None:
        self._due = min(self._due, time.monotonic() + GRACE)
        if not self._warned:
            self._warned = True
            free_mapped(pid for pids in self.families() for pid in pids)
            self.deliver(signal.SIGTERM)
            self.deliver(signal.SIGCONT)
        super()._wind_up()

    def _settle(self) -> None:
        if self._closing and not self.over and self.families():
            if self._released or time.monotonic() >= self._due:
                self.out_of_grace()
                self.deliver(signal.SIGKILL)
            self.node.limits[_Alarm(self._patrol)] = time.monotonic() + _FAST_POLL
        else:
            super()._settle()
