"""From named nodes to the counts that the planner works with. Every back end that knows names comes through here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Set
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


def _zone(hosts: frozenset[str], occupancy: Occupancy) -> Zone:
    ours = {pilot: count for pilot, held in occupancy.ours.items() if (count := len(hosts & held))}
    shared = {host for held in occupancy.ours.values() for host in held}
    changes = Counter(end for host, end in occupancy.ends.items() if host in hosts and host not in shared)
    for start, end, held in occupancy.reserved:
        changes[start] -= len(hosts & held)
        changes[end] += len(hosts & held)
    return Zone(len((hosts & occupancy.free) - shared), sorted(item for item in changes.items() if item[1]), ours)


def build_queue(usable: Set[str], occupancy: Occupancy, wanted: Iterable[Wanted], depth: int) -> Queue:
    """`usable` are the nodes that pilots may take. A job that can use none of them is no concern of ours."""
    jobs: list[Wanted] = []
    for job in wanted:
        if job.nodes <= len(job.hosts) and not job.hosts.isdisjoint(usable):
            jobs.append(job)
            if len(jobs) == CONSIDERED:
                break
    distinct = dict.fromkeys(job.hosts for job in jobs)
    zones = list(dict.fromkeys([frozenset(usable).union(*distinct), *distinct]))
    around = {hosts: tuple(index for index, zone in enumerate(zones) if hosts <= zone) for hosts in distinct}
    waiting = [Waiting(job.id, job.nodes, job.seconds, job.kind, around[job.hosts]) for job in jobs]
    return Queue([_zone(hosts, occupancy) for hosts in zones], waiting, depth)
