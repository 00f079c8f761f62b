"""From named nodes to the counts that the planner works with. Every back end that knows names comes through here."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cache
from typing import NamedTuple

from gapfit.launcher.planner.model import Queue, Waiting, Zone

CONSIDERED = 500  # waiting jobs, from the head of the queue: as far as Slurm's backfill looks by default


class Wanted(NamedTuple):
    """A job that waits for nothing but nodes."""

    id: str
    nodes: int
    seconds: float
    kind: str
    hosts: frozenset[str]  # all that it may use, without those that are down


class Occupancy(NamedTuple):
    free: Set[str]
    ours: Mapping[int, Set[str]]  # by pilot
    ends: Mapping[str, float]  # for each node with others' jobs, when the last of their limits ends
    reserved: Iterable[tuple[float, float, Set[str]]] = ()  # start and end of each future reservation


class _Fate(NamedTuple):
    """What becomes of one node."""

    pilot: int | None  # that holds it
    end: float | None  # of others' jobs on it
    free: bool
    reserved: tuple[tuple[float, float], ...]  # in order

    def changes(self) -> Iterator[tuple[float, int]]:
        """A node is taken only once, however many jobs and reservations overlap on it."""
        taken_until = -math.inf if self.free or self.pilot is not None else self.end or math.inf
        for start, end in (*self.reserved, (math.inf, math.inf)):
            if start > taken_until:
                yield from ((time, n) for time, n in ((taken_until, 1), (start, -1)) if math.isfinite(time))
            taken_until = max(taken_until, end)


def _zones(zones: list[frozenset[str]], occupancy: Occupancy) -> list[Zone]:
    """Nodes with one fate are counted together. One that several pilots share counts for the newest."""
    holder = {host: pilot for pilot, held in sorted(occupancy.ours.items()) for host in held}
    reserved: dict[str, tuple[tuple[float, float], ...]] = {}
    for start, end, held in sorted(occupancy.reserved, key=lambda reservation: reservation[0]):
        reserved |= {host: (*reserved.get(host, ()), (start, end)) for host in held}
    numbers: dict[_Fate, int] = {}
    number_of = {}
    for host in zones[0]:
        free = host in occupancy.free and host not in holder
        fate = _Fate(holder.get(host), occupancy.ends.get(host), free, reserved.get(host, ()))
        number_of[host] = numbers.setdefault(fate, len(numbers))
    fates = [(fate, list(fate.changes())) for fate in numbers]

    def count(hosts: frozenset[str]) -> Zone:
        free, changes, ours = 0, defaultdict[float, int](int), defaultdict[int, int](int)
        for number, nodes in Counter(map(number_of.__getitem__, hosts)).items():
            fate, moments = fates[number]
            free += nodes * fate.free
            if fate.pilot is not None:
                ours[fate.pilot] += nodes
            for time, change in moments:
                changes[time] += change * nodes
        return Zone(free, sorted(item for item in changes.items() if item[1]), dict(ours))

    return [count(hosts) for hosts in zones]


def build_queue(usable: Set[str], occupancy: Occupancy, wanted: Iterable[Wanted], depth: int) -> Queue:
    """`usable` are the nodes that pilots may take. A job that can use none of them is no concern of ours."""
    jobs: list[Wanted] = []
    concerns_us = cache(lambda hosts: not hosts.isdisjoint(usable))
    for job in wanted:
        if job.nodes <= len(job.hosts) and concerns_us(job.hosts):
            jobs.append(job)
            if len(jobs) == CONSIDERED:
                break
    distinct = dict.fromkeys(job.hosts for job in jobs)
    zones = list(dict.fromkeys([frozenset(usable).union(*distinct), *distinct]))
    # Showing that one large set holds another is quickest by the few nodes that it lacks.
    lacks = [zones[0] - zone if 2 * len(zone) > len(zones[0]) else None for zone in zones]
    around = {
        hosts: tuple(
            index
            for index, (zone, lack) in enumerate(zip(zones, lacks, strict=True))
            if (hosts <= zone if lack is None else hosts.isdisjoint(lack))
        )
        for hosts in distinct
    }
    waiting = [Waiting(job.id, job.nodes, job.seconds, job.kind, around[job.hosts]) for job in jobs]
    return Queue(_zones(zones, occupancy), waiting, depth)
