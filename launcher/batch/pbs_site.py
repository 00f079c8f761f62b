"""A PBS server's queues: their limits, and the hosts that each may use."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from gapfit.launcher.batch.base import BatchError
from gapfit.launcher.batch.misfits import known_queue
from gapfit.launcher.batch.pbs_nodes import Chunk, Hosts, partition_of
from gapfit.launcher.batch.pbs_output import Record, is_on, listing, span
from gapfit.launcher.batch.submitter import user_name


class Bounds(NamedTuple):
    least: float
    most: float


def is_reservation(queue: str) -> bool:
    return bool(re.fullmatch(r"[RSM]\d+", queue))


def _limit(text: str, user: str) -> float:
    """A user's, from a list like `[u:PBS_GENERIC=10],[u:alice=5],[o:PBS_ALL=100]`."""
    limits = {name: float(count) for name, count in re.findall(r"\[([uo]:[^=\]]+)=(\d+)\]", re.sub(r'[\s"]', "", text))}
    own = limits.get(f"u:{user}", limits.get("u:PBS_GENERIC", math.inf))
    return min(own, limits.get("o:PBS_ALL", math.inf))


def job_limits(record: Record, user: str) -> tuple[float, float]:
    """How many jobs a queue or server lets a user have in all, and running."""
    queued = min(_limit(record.get("max_queued", ""), user), float(record.get("max_queuable", math.inf)))
    older = (float(record.get(name, math.inf)) for name in ("max_user_run", "max_running"))
    return queued, min(_limit(record.get("max_run", ""), user), *older)


class Site:
    def __init__(self, queue: str | None) -> None:
        if not (servers := listing("Server", "qstat", "-B", "-f")):
            raise BatchError("qstat listed no server")
        self.server = next(iter(servers.values()))
        self.queues = listing("Queue", "qstat", "-Q", "-f")
        self.queue = known_queue(queue or self.server.get("default_queue") or None, self.queues, "PBS")
        self.targets = list(self._targets(self.queue, set())) or [self.queue]

    def _targets(self, name: str, seen: set[str]) -> Iterator[str]:
        """The queues in which a job may end up, by way of any routing queues."""
        if name in self.queues and name not in seen:
            seen.add(name)
            if not (onward := self.queues[name].get("route_destinations")):
                yield name
            for destination in re.findall(r"([^,@\s]+)(?:@[^,]*)?", onward or ""):
                yield from self._targets(destination, seen)

    @property
    def blind(self) -> bool:
        return not is_on(self.server, "query_other_jobs")

    def runs(self, queue: str) -> bool:
        """Whether the scheduler starts this queue's jobs now."""
        record = self.queues.get(queue, {})
        return is_on(self.server, "scheduling") and is_on(record, "started") and "route_destinations" not in record

    def bounds(self, resource: str) -> Bounds:
        """On a pilot's `walltime` or `nodect`. Behind a routing queue, one target that takes it is enough."""

        def own(record: Record) -> Bounds:
            least, most = (span(record.get(f"resources_{end}", {}).get(resource)) for end in ("min", "max"))
            return Bounds(least or 0, most or span(self.server.get("resources_max", {}).get(resource)) or math.inf)

        entry, targets = own(self.queues[self.queue]), [own(self.queues[name]) for name in self.targets]
        return Bounds(
            max(entry.least, min(it.least for it in targets)), min(entry.most, max(it.most for it in targets))
        )

    def job_limits(self) -> tuple[float, float]:
        me = user_name()
        queued, running = zip(*(job_limits(self.queues[name], me) for name in self.targets), strict=True)
        outer = job_limits(self.server, me), job_limits(self.queues[self.queue], me), (max(queued), max(running))
        return min(limit[0] for limit in outer), min(limit[1] for limit in outer)

    def defaults(self, queue: str, kind: str) -> dict[str, str]:
        return {**self.server.get(kind, {}), **self.queues.get(queue, {}).get(kind, {})}

    def served(self, hosts: Hosts, queue: str) -> frozenset[str]:
        """A queue that has vnodes tied to it uses only those, and no other queue does."""
        partition = partition_of(self.queues.get(queue, {}))
        tied = frozenset(name for name, host in hosts.items() if queue in host.queues)
        return tied or frozenset(name for name, it in hosts.items() if not it.queues and it.partition == partition)

    def allowed(self, hosts: Hosts, queue: str, chunk: Chunk) -> frozenset[str]:
        return self.served(hosts, queue) & hosts.holding({**self.defaults(queue, "default_chunk"), **chunk})
