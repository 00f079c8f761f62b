"""The simulated scheduler: whole nodes, first come first served, with EASY backfill.

It shares no code with the planner's idea of a scheduler, so that a fault in that idea shows in the figures.
"""

import math
from bisect import insort
from heapq import merge

from gapfit.launcher.planner.model import Queue, Step, Waiting, Zone


class Easy:
    """It knows what jobs request, and never how long they run."""

    def __init__(self, nodes: int) -> None:
        self.free = nodes
        self.waiting: list[Waiting] = []
        self.pilots: dict[int, tuple[float, int]] = {}  # the end of each one's limit, and its nodes
        self._ends: list[tuple[float, int]] = []

    def reservation(self) -> tuple[float, int]:
        """When the first waiting job is due, and how many nodes it then leaves."""
        if not self.waiting:
            return math.inf, self.free
        due, spare = math.inf, self.free - self.waiting[0].nodes
        for end, nodes in merge(self._ends, sorted(self.pilots.values())):
            if spare >= 0 and end > due:
                break
            due, spare = end, spare + nodes
        return due, spare

    def _start(self, job: Waiting, now: float) -> Waiting:
        self.waiting.remove(job)
        self.free -= job.nodes
        insort(self._ends, (now + job.seconds, job.nodes))
        return job

    def schedule(self, now: float) -> list[Waiting]:
        """Start the jobs that can."""
        started = []
        while self.waiting and self.waiting[0].nodes <= self.free:
            started.append(self._start(self.waiting[0], now))
        if small := [job for job in self.waiting if job.nodes <= self.free] if self.free else []:
            due, spare = self.reservation()
            for job in small:
                outlasts = now + job.seconds > due
                if job.nodes <= (min(self.free, spare) if outlasts else self.free):
                    spare -= job.nodes * outlasts
                    started.append(self._start(job, now))
        return started

    def finish(self, job: Waiting, start: float) -> None:
        self._ends.remove((start + job.seconds, job.nodes))
        self.free += job.nodes

    def steps(self) -> list[Step]:
        if not self.free:
            return []
        due, spare = self.reservation()
        lasting = min(spare, self.free)
        return [step for step in (Step(lasting, 1), Step(self.free - lasting, 1, due)) if step.nodes]

    def queue(self) -> Queue:
        ours = {number: nodes for number, (_, nodes) in self.pilots.items()}
        return Queue([Zone(self.free, tuple(self._ends), ours)], tuple(self.waiting))

    def admit(self, pilot: int, nodes: int, end: float) -> bool:
        """Start a pilot, if that takes nothing that the first waiting job needs. Call `schedule` first."""
        if nodes > sum(step.nodes for step in self.steps() if end <= (step.until or math.inf)):
            return False
        self.free -= nodes
        self.pilots[pilot] = end, nodes
        return True

    def trim(self, pilot: int, end: float) -> None:
        self.pilots[pilot] = min(self.pilots[pilot], (end, self.pilots[pilot][1]))

    def release(self, pilot: int) -> None:
        self.free += self.pilots.pop(pilot)[1]
