"""Slurm's waiting jobs as the planner wants them: in order, and in whole nodes."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from gapfit.launcher.batch.slurm_jobs import Listed, Request
from gapfit.launcher.batch.slurm_needs import Need, Needs
from gapfit.launcher.batch.slurm_nodes import Node, Share, expand
from gapfit.launcher.batch.slurm_site import Site, epoch
from gapfit.launcher.batch.zones import CONSIDERED, Occupancy, Wanted, build_queue
from gapfit.launcher.planner.model import Queue

EXAMINED = 5000  # jobs and array tasks, of which many small ones make one wanted node
Reservation = tuple[float, float, frozenset[str]]  # start, end and nodes


class Scene(NamedTuple):
    """One look at the cluster."""

    now: float
    nodes: Sequence[Node]
    jobs: Sequence[Listed]
    reservations: Sequence[Reservation]  # that have not ended
    until: Mapping[str, float]  # when a plan or a reservation first names each node


def _occupancy(scene: Scene, prefix: str, up: frozenset[str]) -> Occupancy:
    """From the one listing of jobs, and not from node states, so that no node is missed or counted twice."""
    ours: dict[int, frozenset[str]] = {}
    ends: dict[str, float] = {}
    for job in scene.jobs:
        if not job.holds_nodes:
            continue
        if (pilot := job.pilot(prefix)) is not None:
            ours[pilot] = expand(job.hosts)
            continue
        end = epoch(job.end) or math.inf
        for host in expand(job.hosts):
            ends[host] = max(ends.get(host, end), end)
    future = [reservation for reservation in scene.reservations if reservation[0] > scene.now]
    return Occupancy(up.difference(ends, *ours.values()), ours, ends, future)


class _Packing:
    """Turns jobs into wanted nodes. One that can share first takes the room beside other jobs."""

    def __init__(self, scene: Scene, occupancy: Occupancy, nodes: Sequence[Node], pilot: Share) -> None:
        self.wanted: list[Wanted] = []
        self._scene, self._occupancy = scene, occupancy
        self._sizes = {node.name: node.size for node in nodes}
        pilots = Counter(host for hosts in occupancy.ours.values() for host in hosts)
        mixed = [node for node in nodes if node.name in occupancy.ends]
        self._room = {node.name: node.idle for node in mixed if node.idle.cores}
        # What would be idle without our pilots, on the nodes that they share with others.
        self._beside = {node.name: node.idle.less(pilot, -pilots[node.name]) for node in mixed if node.name in pilots}
        self._roomy: dict[tuple[frozenset[str], Share], list[str]] = {}
        self._opened: dict[frozenset[str], tuple[int, Share]] = {}  # the last node wanted for small jobs, and its room
        self._hosts = cache(self._hosts_for)

    def add(self, job: str, kind: str, need: Need) -> None:
        nodes = need.nodes if need.share is None else self._beyond_room(need, need.share)
        if not nodes:
            return
        hosts = self._hosts(need.hosts, need.required, need.share, nodes if need.required else 0)
        if need.share and need.nodes == 1:
            shares = need.pieces or 1
            index, room = self._opened.get(hosts, (0, Share(0)))
            if room.times(need.share) >= shares:
                self._opened[hosts] = index, room.less(need.share, shares)
                first = self.wanted[index]  # the node is wanted as soon as any of them could start
                self.wanted[index] = first._replace(seconds=min(first.seconds, need.seconds))
                return
            size = self._sizes[next(iter(hosts))] if hosts else Share(0)
            self._opened[hosts] = len(self.wanted), size.less(need.share, shares)
        self.wanted.append(Wanted(job, max(nodes, len(need.required)), need.seconds, kind, hosts))

    def _beyond_room(self, need: Need, share: Share) -> int:
        """The whole nodes that it needs as well. If none, it starts without us, and its room is taken."""
        key = need.required or need.hosts, share
        if key not in self._roomy:
            hosts, (cores, memory, _) = key
            rooms = self._room.items()
            self._roomy[key] = [h for h, it in rooms if it.cores >= cores and it.megabytes >= memory and h in hosts]
        candidates = self._roomy[key]
        left, taken, full = need.pieces or need.nodes, {}, set()
        for host in candidates:
            if not left:
                break
            if not (count := self._room[host].times(share)):
                full.add(host)
            elif self._scene.until.get(host, math.inf) >= self._scene.now + need.seconds:
                taken[host] = min(count, left) if need.pieces else 1
                left -= taken[host]
        if full:
            candidates[:] = [host for host in candidates if host not in full]
        if not left and len(taken) >= need.fewest:
            self._room |= {host: self._room[host].less(share, count) for host, count in taken.items()}
            return 0
        return max(math.ceil(left / need.density), need.fewest - len(taken))

    def _hosts_for(
        self, hosts: frozenset[str], required: frozenset[str], share: Share | None, nodes: int
    ) -> frozenset[str]:
        # No pilot ends for a job that its neighbours would still keep out.
        if useless := {host for host, room in self._beside.items() if share is None or not room.holds(share)}:
            hosts -= useless
        if not required:
            return hosts
        # The planner only counts. So it gets just enough nodes: the named ones, and the first to be free.
        free, ends = self._occupancy.free, self._occupancy.ends
        rest = heapq.nsmallest(nodes - len(required), hosts - required, lambda h: (h not in free, ends.get(h, 0), h))
        return (required & hosts).union(rest)


def _in_order(
    site: Site, scene: Scene, requests: Mapping[str, tuple[int, Request]], needs: Needs, open_: frozenset[str]
) -> Iterator[tuple[Listed, Need]]:
    """A job that names several partitions stands in the line of the first that has enough `open_` nodes."""
    lines = []
    for job in scene.jobs:
        if job.id in requests and job.waits_for_nodes:
            partitions = [it for name in job.partitions.split(",") if (it := site.partitions.get(name)) and it.up]
            lines += [(-it.tier, -requests[job.id][0], int(job.array), job, it.name, partitions) for it in partitions]
    supply = cache(lambda hosts: len(hosts & open_))
    for *_, job, name, partitions in sorted(lines, key=lambda line: line[:3]):
        ranked = sorted(partitions, key=lambda partition: -partition.tier)
        options = {it.name: need for it in ranked if (need := needs.of(requests[job.id][1], job.excluded, it.name))}
        if options and name == min(options, key=lambda it: supply(options[it].hosts) < options[it].nodes):
            yield job, options[name]


def _our_part(wanted: list[Wanted], occupancy: Occupancy, theirs: frozenset[str]) -> Iterator[Wanted]:
    """A job may need the nodes of other launchers' pilots too. Each then frees its part, or none would free any."""
    ours = frozenset[str]().union(*occupancy.ours.values())
    count = cache(lambda hosts: [len(hosts & group) for group in (occupancy.free, ours, theirs - ours)])
    for job in wanted:
        free, held, others = count(job.hosts)
        shared = free + held < job.nodes <= free + held + others
        yield job._replace(nodes=free + math.ceil((job.nodes - free) * held / (held + others))) if shared else job


def read_queue(
    site: Site,
    scene: Scene,
    requests: Mapping[str, tuple[int, Request]],
    *,
    prefix: str,
    usable: frozenset[str],
    pilot: Share,
) -> Queue:
    """`pilot` is what each of ours has of a node that it shares."""
    reserved = {host for start, _, hosts in scene.reservations if start <= scene.now for host in hosts}
    nodes = [node for node in scene.nodes if node.up and node.name not in reserved]
    up = frozenset(node.name for node in nodes)
    occupancy, usable = _occupancy(scene, prefix, up), usable & up
    packing = _Packing(scene, occupancy, nodes, pilot)
    running = Counter(job.array for job in scene.jobs if job.state != "PENDING")
    concerns_us = cache(lambda hosts: not hosts.isdisjoint(usable))

    def tasks() -> Iterator[tuple[str, str, Need]]:
        for job, need in _in_order(site, scene, requests, Needs(site, nodes), up.difference(occupancy.ends)):
            # With no reservation in sight, the planner could not tell that this job must wait for its end.
            if concerns_us(need.hosts) and (scene.reservations or "maintenance" not in job.reason):
                kind = "|".join((job.user, job.partitions, job.excluded, *requests[job.id][1]))
                allowed = max(job.throttle - running[job.array], 0) if job.throttle else None
                yield from ((task, kind, need) for task in islice(job.tasks(), allowed))

    for task in islice(tasks(), EXAMINED):
        packing.add(*task)
        if len(packing.wanted) == CONSIDERED:
            break
    pilots = (job for job in scene.jobs if job.backfills and job.holds_nodes and job.pilot(prefix) is None)
    theirs = frozenset(host for job in pilots for host in expand(job.hosts))
    wanted = _our_part(packing.wanted, occupancy, theirs) if theirs else packing.wanted
    return build_queue(usable, occupancy, (job for job in wanted if job.nodes), site.depth)
