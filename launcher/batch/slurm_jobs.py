"""Two listings of everyone's jobs. No one format has all fields before Slurm 24.05, and the first is often enough."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gapfit.launcher.batch.base import pilot_named
from gapfit.launcher.batch.slurm_site import epoch

NICE = 1_000_000_000  # above any site's priority weights, so that every other job goes first
LISTING = "%A|%F|%K|%U|%T|%S|%e|%Y|%N|%x|%y|%P|%r|%j"
REQUESTS = (
    "JobID:|,PriorityLong:|,Dependency:|,Reservation:|,EligibleTime:|,TimeLimit:|,MinTime:|,OverSubscribe:|,"
    "MaxNodes:|,NumCPUs:|,NumTasks:|,NTPerNode:|,MinCpus:|,MinMemory:|,tres-alloc:|,tres-per-node:|,tres-per-job:|,"
    "tres-per-task:|,ReqNodes:|,Feature:"
)
# ReqNodeNotAvail also covers nodes that are only kept for another job. Those that are really out are in sinfo.
_FOR_NODES = ("None", "Resources", "Priority", "SchedDefer", "Nodes required for job are ", "ReqNodeNotAvail")


class Listed(NamedTuple):
    id: str
    array: str  # the job's own id, if it is in none
    indices: str
    user: str
    state: str
    start: str  # planned, if it waits
    end: str
    planned: str
    hosts: str
    excluded: str
    nice: str
    partitions: str
    reason: str
    name: str

    def pilot(self, prefix: str) -> int | None:
        """Its number, if it is one of this workspace's."""
        number = pilot_named(self.name, prefix)
        return number if number is not None and self.user == str(os.getuid()) else None

    @property
    def backfills(self) -> bool:
        """Whether it is a pilot, whoever's, that takes only what nobody waits for."""
        return self.nice == str(NICE) and self.name.startswith("gapfit-")

    @property
    def waits_for_nodes(self) -> bool:
        return self.state == "PENDING" and self.reason.startswith(_FOR_NODES) and not self.backfills

    @property
    def holds_nodes(self) -> bool:
        return self.state not in ("PENDING", "COMPLETING", "SUSPENDED")

    @property
    def throttle(self) -> int | None:
        return int(found[1]) if (found := re.search(r"%(\d+)", self.indices)) else None

    def _ranges(self) -> list[range]:
        found = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", self.indices.partition("%")[0])
        return [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in found]

    @property
    def size(self) -> int:
        """One line stands for all of an array's waiting tasks."""
        return sum(map(len, self._ranges())) or 1

    def tasks(self) -> Iterator[str]:
        """Ids that leave the queue as the tasks start, which the array's own does not."""
        ranges = self._ranges()
        return (f"{self.array}_{index}" for indices in ranges for index in indices) if ranges else iter([self.id])


class Request(NamedTuple):
    """What a waiting job asks for, in squeue's words."""

    time: str
    min_time: str
    sharing: str
    max_nodes: str
    cpus: str
    tasks: str
    tasks_per_node: str
    min_cpus: str
    min_memory: str  # for each node or for each CPU: squeue does not say
    totals: str
    node_gres: str
    job_gres: str
    task_gres: str
    required: str
    features: str


def _rows(output: str, width: int) -> Iterator[list[str]]:
    """The last field is the user's own text. Site notices and other stray lines are passed over."""
    rows = (line.split("|", width - 1) for line in output.split("\n"))
    return (row for row in rows if len(row) == width and row[0].isdecimal())


def parse_listing(output: str) -> list[Listed]:
    return list(map(Listed._make, _rows(output, len(Listed._fields))))


def parse_requests(output: str, now: float) -> dict[str, tuple[int, Request]]:
    """Priority and request by job id, of the jobs that are not held, dependent, deferred or in a reservation.

    A job's reason cannot tell: until the scheduler has looked at it, it may be `Resources`.
    """
    return {
        number: (int(priority), Request._make(rest))
        for number, priority, dependency, reservation, eligible, *rest in _rows(output, len(Request._fields) + 5)
        if priority.isdecimal() and priority != "0" and {dependency, reservation} <= {"", "(null)"}
        if (epoch(eligible) or 0) <= now
    }
