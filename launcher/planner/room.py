"""The room that others' jobs leave for pilots: the scheduler's own pass, made as if no pilot were there.

Jobs are taken in order. One that fits now starts. Of those that do not, the first `depth` get their nodes kept from
the earliest moment at which they fit. With a depth of 1 that is EASY backfill, and with more it is conservative.

A job that should have started and has not is held by something that we cannot see. Its kind is passed over for an
hour, and for twice as long after each further try.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from gapfit.launcher.planner.model import Claim, Queue, Waiting, Zone

REST = 3600.0


class Ceiling(NamedTuple):
    """From this moment on, pilots may hold only this many nodes of a zone."""

    time: float
    nodes: int
    job: str | None  # that is due then; None for a reservation


class Room(NamedTuple):
    ceilings: list[list[Ceiling]]  # for each zone, falling; the first holds now
    claims: dict[str, Claim]


class _Profile:
    """How many nodes of a zone no other job has, from each moment on."""

    def __init__(self, zone: Zone, now: float) -> None:
        # A job that is past its limit may end at any moment, but has not.
        self.times = [now, *(time if time > now else now + 1 for time, _ in zone.changes)]
        self.levels = list(accumulate((n for _, n in zone.changes), initial=zone.free + sum(zone.ours.values())))
        self._jobs: dict[float, str] = {}

    def earliest(self, job: Waiting, after: float) -> float:
        start = after
        for time, following, level in zip(self.times, [*self.times[1:], math.inf], self.levels, strict=True):
            if time >= start + job.seconds:
                break
            if level < job.nodes and following > start:
                start = following
        return start

    def fits_now(self, job: Waiting) -> bool:
        return min(self.levels[: max(bisect_left(self.times, self.times[0] + job.seconds), 1)]) >= job.nodes

    def take(self, job: Waiting, start: float) -> None:
        first, last = self._split(start), self._split(start + max(job.seconds, 1))
        self.levels[first:last] = [level - job.nodes for level in self.levels[first:last]]
        self._jobs.setdefault(start, job.id)

    def _split(self, time: float) -> int:
        index = bisect_left(self.times, time)
        if index == len(self.times) or self.times[index] != time:
            self.times.insert(index, time)
            self.levels.insert(index, self.levels[index - 1])
        return index

    def ceilings(self) -> Iterator[Ceiling]:
        lowest = math.inf
        for time, level in dict(zip(self.times, self.levels, strict=True)).items():
            if level < lowest:
                lowest = level
                yield Ceiling(time, max(level, 0), self._jobs.get(time))


def _reserve(job: Waiting, profiles: list[_Profile], now: float) -> bool:
    start, agreed = now, False
    while not agreed and start < math.inf:
        starts = [profiles[zone].earliest(job, start) for zone in job.zones]
        start, agreed = max(starts), min(starts) == max(starts)
    for zone in job.zones if start < math.inf else ():
        profiles[zone].take(job, start)
    return start < math.inf


def room(queue: Queue, now: float, claims: Mapping[str, Claim], patience: float) -> Room:
    """`patience` is how long a job may take to start on nodes that were left free for it."""
    profiles = [_Profile(zone, now) for zone in queue.zones]
    still = {job.id for job in queue.waiting} if claims else set()
    known = {kind: claim for kind, claim in claims.items() if claim.job in still}
    futile = {kind for kind, it in known.items() if patience < now - it.since <= REST * 2 ** (it.tries - 1)}
    kept = {kind: claim for kind, claim in known.items() if now - claim.since > patience}
    depth, everywhere = queue.depth, profiles[0].levels
    for job in queue.waiting:
        if (job.nodes > everywhere[0] and not depth) or job.kind in futile:
            continue
        if all(profiles[zone].fits_now(job) for zone in job.zones):
            for zone in job.zones:
                profiles[zone].take(job, now)
            claim = kept.get(job.kind) or known.get(job.kind) or Claim(job.id, now)
            kept[job.kind] = claim if now - claim.since <= patience else Claim(job.id, now, claim.tries + 1)
        elif depth:
            depth -= _reserve(job, profiles, now)
    return Room([list(profile.ceilings()) for profile in profiles], kept)
