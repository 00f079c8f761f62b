"""Grid Engine counts slots, and the planner counts nodes. This turns others' jobs from the one into the other."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from gapfit.launcher.batch.base import pilot_named
from gapfit.launcher.batch.gridengine_site import ONE_HOST, Site
from gapfit.launcher.batch.gridengine_status import Entry, Listing, host_of
from gapfit.launcher.batch.zones import CONSIDERED, Wanted

NEW_QUESTIONS = 20  # in one round, so that a varied queue does not flood the master
_DOWN = frozenset("ucdoEDC")  # unreachable, misconfigured, disabled, or shut by its calendar


class Host(NamedTuple):
    slots: int
    free: int
    ours: dict[int, int]  # the slots of each pilot
    end: float | None  # of the last of others' jobs here
    limit: float  # of a job's run time
    up: bool


def hosts_of(listing: Listing, prefix: str) -> dict[str, Host]:
    """Queues on one host are taken to share its processors, so a job in any of them takes slots from all."""
    queues = defaultdict(list)
    for instance in listing.instances.values():
        queues[host_of(instance.name)].append(instance)
    hosts = {}
    for name, instances in queues.items():
        ours, ends, used = defaultdict[int, int](int), [], 0
        for job, instance in listing.placed[name]:
            used += job.slots
            if (pilot := pilot_named(job.name, prefix)) is not None:
                ours[pilot] += job.slots
            else:
                ends.append((job.start or 0) + (job.seconds or instance.limit))
        slots = max(min(it.slots, it.available + it.reserved + used) for it in instances)
        used += sum(it.reserved for it in instances)
        limit, up = max(it.limit for it in instances), any(_DOWN.isdisjoint(it.state) for it in instances)
        hosts[name] = Host(slots, max(slots - used, 0), dict(ours), max(ends, default=None), limit, up)
    return hosts


class _Supply:
    """What some hosts have for jobs that are alike. Slots left over by one such job serve the next."""

    def __init__(self, hosts: list[Host], chunk: int | None) -> None:
        def gives(slots: int) -> int:
            return slots if chunk is None else chunk * (slots >= chunk)

        # The planner sees an idle host or one of ours as a node, and knows nothing of loose slots on the others.
        self._spare = sum(gives(host.free) for host in hosts if host.free < host.slots)
        gains = [gives(host.slots) for host in hosts if host.free == host.slots]
        gains += [gives(it.free + sum(it.ours.values())) - gives(it.free) for it in hosts if it.ours]
        self._nodes, self._slots = len(gains), sum(gains)
        sizes = [gives(host.slots) for host in hosts]
        self._size, self._capacity = max(sizes), sum(sizes)

    def nodes_for(self, slots: int) -> int:
        """None are needed by one that fits loose slots, or that never can fit."""
        if slots > self._capacity:
            return 0
        if (need := slots - self._spare) <= 0:
            self._spare -= slots
            return 0
        if need > self._slots:
            return self._nodes + math.ceil((need - self._slots) / self._size)
        nodes = math.ceil(need * self._nodes / self._slots)
        self._spare = nodes * self._slots // self._nodes - need
        return nodes


def _allowed(job: Entry, site: Site, most: int) -> Set[str] | None:
    """Where it may run. None if that would take the questions asked so far beyond `most`."""
    needs = [[("-U", job.owner)], *([("-l", resource)] for resource in job.resources)]
    needs += [[("-q", ",".join(job.queues))]] if job.queues else []
    needs += [[("-pe", name) for name in site.matching(job.environment)]] if job.environment else []
    for question in (question for choices in needs for question in choices):
        if question not in site.known and len(site.known) >= most:
            return None
        site.hosts(question)
    return frozenset.intersection(*(frozenset[str]().union(*map(site.hosts, choices)) for choices in needs))


def _chunk(job: Entry, site: Site) -> int | None:
    """How many slots it takes on each of its hosts. None stands for any number."""
    rule = site.environment(site.matching(job.environment)[0]).rule if job.environment else ""
    return job.slots if rule == ONE_HOST and job.slots > 1 else int(rule) if rule.isdecimal() else None


def wanted(jobs: list[Entry], hosts: Mapping[str, Host], site: Site) -> Iterator[Wanted]:
    """A job that fits loose slots is left out: it is about to start, or waits for something else."""
    most = len(site.known) + NEW_QUESTIONS
    supplies: dict[str, tuple[frozenset[str], _Supply] | None] = {}
    for job in jobs[: 10 * CONSIDERED]:
        kind = " ".join(map(str, (job.owner, job.slots, job.seconds, job.environment, *job.queues, *job.resources)))
        if kind not in supplies:
            allowed = _allowed(job, site, most) or frozenset()
            chunk = _chunk(job, site) if allowed else None
            fit = {
                name: host
                for name in allowed
                if (host := hosts.get(name)) and host.up and host.slots >= (chunk or 1)
                if host.limit >= (job.seconds or 0)
            }
            supplies[kind] = (frozenset(fit), _Supply(list(fit.values()), chunk)) if fit else None
        if found := supplies[kind]:
            names, supply = found
            seconds = job.seconds or max(hosts[name].limit for name in names)
            for _ in range(min(job.tasks, CONSIDERED)):
                if nodes := supply.nodes_for(job.slots):
                    yield Wanted(job.id, nodes, seconds, kind, names)
