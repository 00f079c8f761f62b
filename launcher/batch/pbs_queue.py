"""Others' jobs and reservations on PBS: when they will want which hosts, and which jobs wait only for hosts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from functools import cache, cached_property

from gapfit.launcher.batch import zones
from gapfit.launcher.batch.base import pilot_named
from gapfit.launcher.batch.pbs_nodes import Hosts, chunks
from gapfit.launcher.batch.pbs_output import Record, described, end_of, moment, owner, span
from gapfit.launcher.batch.pbs_site import Site, is_reservation
from gapfit.launcher.batch.submitter import user_name
from gapfit.launcher.planner.model import Queue

LOWEST_PRIORITY = "-1024"
_ENDLESS = 5 * 365 * 86400.0  # what the scheduler assumes of a job without a walltime
_UNEXAMINED = 10.0  # a job this new may be about to get a reason that has nothing to do with nodes
_VERDICT = re.compile(r"Not Running|Can Never Run")
_FOR_NODES = re.compile(
    r"Not Running: .*(Insufficient amount of resource|Not enough|No available resources|too few free|node is in use"
    r"|ineligible state|Job would (interfere|conflict|break strict)|preempt enough|won't fit on node)"
)


def pilot_number(job: Record, prefix: str) -> int | None:
    return pilot_named(str(job.get("Job_Name")), prefix) if owner(job) == user_name() else None


def _is_filler(job: Record) -> bool:
    """A backfill pilot of any workspace. Pilots do not make way for each other."""
    return str(job.get("Job_Name")).startswith("gapfit-") and job.get("Priority") == LOWEST_PRIORITY


def _copies(job: Record) -> int:
    """How many of it could start: for an array, its waiting subjobs."""
    if "array_state_count" not in job:
        return job.get("job_state") == "Q"
    counts = defaultdict(int, {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", job["array_state_count"])})
    allowed = int(job.get("max_run_subjobs", zones.CONSIDERED + counts["Running"])) - counts["Running"]
    return max(min(counts["Queued"], allowed), 0) if job.get("job_state") in ("Q", "B") else 0


class Workload:
    """One reading of the server."""

    def __init__(
        self, site: Site, hosts: Hosts, jobs: Mapping[str, Record], reserved: list[Record], prefix: str, now: float
    ) -> None:
        self._site, self._hosts, self._jobs, self._prefix, self._now = site, hosts, jobs, prefix, now
        self._up = frozenset(name for name, host in hosts.items() if host.up)
        self._others = {n: job for n, job in jobs.items() if pilot_number(job, prefix) is None and not _is_filler(job)}
        self._reserved = [
            (start, end, hosts.named_in(record.get("resv_nodes")))
            for record in reserved
            if (start := moment(record.get("reserve_start"))) and (end := moment(record.get("reserve_end")) or 0) > now
        ]
        self._shape = cache(self._find_shape)
        self._served = cache(lambda queue: site.served(hosts, queue) & self._up)
        self._allowed = cache(lambda queue, holding: self._served(queue) & holding)

    def _estimate(self, job: Record) -> float | None:
        """An estimate stays on a job after the scheduler has dropped it, so one that has passed means nothing."""
        start = moment(job.get("estimated", {}).get("start_time"))
        return start if start and start > self._now and _copies(job) else None

    def _waits_for_nodes(self, job: Record) -> bool:
        if not (_copies(job) and self._site.runs(job.get("queue", ""))) or is_reservation(job["queue"]):
            return False
        if _VERDICT.match(comment := str(job.get("comment", ""))):
            return bool(_FOR_NODES.match(comment))
        return (moment(job.get("etime")) or 0) < self._now - _UNEXAMINED

    @cached_property
    def _waiting(self) -> list[tuple[str, Record]]:
        """A site's own sort keys are not public, but the jobs that it plans for are those that it puts first."""

        def rank(item: tuple[str, Record]) -> tuple[bool, float, float]:
            priority = float(self._site.queues[item[1]["queue"]].get("Priority", 0))
            return self._estimate(item[1]) is None, -priority, moment(item[1].get("qtime")) or 0

        return sorted((item for item in self._others.items() if self._waits_for_nodes(item[1])), key=rank)

    @cached_property
    def unplanned(self) -> bool:
        """Whether jobs were turned down for want of nodes, and none was given a start: `strict_ordering` is off."""
        refused = any(_FOR_NODES.match(str(job.get("comment", ""))) for _, job in self._waiting)
        return refused and not any(_copies(job) and "estimated" in job for job in self._jobs.values())

    def _find_shape(self, queue: str, select: str, place: str) -> tuple[int, frozenset[str]]:
        """The fewest hosts that hold a job, and all those that it may use."""
        needed, pinned, hosts = 0.0, set[str](), frozenset[str]()
        for count, asked in chunks(select):
            chunk = {**self._site.defaults(queue, "default_chunk"), **asked}
            allowed = self._allowed(queue, self._hosts.holding(chunk))
            needed += count if "scatter" in place.split(":") else count / self._hosts.most_held(allowed, chunk)
            pinned |= allowed if len(allowed) == 1 else set()
            hosts = hosts | allowed if hosts else allowed
        return max(math.ceil(round(needed, 6)), len(pinned), 1), hosts

    def _wanted(self) -> Iterator[zones.Wanted]:
        for number, job in self._waiting:
            asked = job.get("Resource_List", {})
            select, place = str(asked.get("select", "1:ncpus=1")), asked.get("place", "")
            nodes, hosts = self._shape(job["queue"], select, place)
            seconds = span(asked.get("min_walltime") or asked.get("walltime")) or _ENDLESS
            kind = f"{owner(job)} {job['queue']} {select} {place}"
            yield from [zones.Wanted(number, nodes, seconds, kind, hosts)] * _copies(job)

    @cached_property
    def _occupancy(self) -> zones.Occupancy:
        hosts = self._hosts
        # A listing has arrays, but not their subjobs.
        subjobs = {number for host in hosts.values() for number in host.jobs if "[" in number}
        ours, busy, leaving = {}, dict[str, float](), set[str]()
        for job in {**self._jobs, **described(sorted(subjobs))}.values():
            held = hosts.named_in(job.get("exec_vnode")) & self._up
            if job.get("job_state") == "E":
                leaving |= held
            elif job.get("job_state") == "R" and (pilot := pilot_number(job, self._prefix)) is not None:
                ours[pilot] = held
            elif job.get("job_state") in ("R", "S", "U"):
                busy |= {name: max(busy.get(name, 0), end_of(job) or math.inf) for name in held}
        for start, end, held in self._reserved:
            busy |= {name: max(busy.get(name, 0), end) for name in held & self._up if start <= self._now}
        free = ({name for name, host in hosts.items() if host.idle} | leaving) - busy.keys()
        ends = {name: end for name, end in busy.items() if end < math.inf}
        return zones.Occupancy(free, ours, ends, [item for item in self._reserved if item[0] > self._now])

    def _own_plan(self) -> Iterator[tuple[float, Set[str]]]:
        """The earliest start of the first job that must wait, where the scheduler gives none."""
        occupancy = self._occupancy
        ours = {name for held in occupancy.ours.values() for name in held}
        for job in self._wanted():
            hosts = job.hosts.difference(*(it[2] for it in occupancy.reserved if it[0] < self._now + job.seconds))
            free, ends = sorted(hosts & occupancy.free), [occupancy.ends.get(name) for name in hosts]
            missing, freed = job.nodes - len(free) - len(hosts & ours), sorted(filter(None, ends))
            if 0 < missing <= len(freed):
                start = freed[missing - 1]
                yield max(start, self._now), set(free[: max(job.nodes - sum(end <= start for end in freed), 0)])
                return

    def claims(self) -> Iterator[tuple[float, Set[str]]]:
        """When others will want which hosts."""
        yield from ((start, held) for start, _, held in self._reserved)
        for job in self._others.values():
            if start := self._estimate(job):
                yield start, self._hosts.named_in(job["estimated"].get("exec_vnode"))
        if self.unplanned:
            yield from self._own_plan()

    def queue(self, usable: Set[str], limited: Set[str]) -> Queue:
        """`limited` jobs would not start on free nodes, whatever their comments say."""
        site = self._site
        # A queue with a depth of its own does not count towards the server's.
        keepers = {job["queue"] if "backfill_depth" in site.queues[job["queue"]] else "" for _, job in self._waiting}
        depth = sum(int(site.queues.get(name, site.server).get("backfill_depth", 1)) for name in keepers or {""})
        wanted = (job for job in self._wanted() if job.id not in limited)
        return zones.build_queue(usable & self._up, self._occupancy, wanted, 0 if self.unplanned else depth)
