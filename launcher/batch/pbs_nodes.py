"""PBS's vnodes, joined into the hosts that pilots take, and which of them can hold a chunk of a `select`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gapfit.launcher.batch.pbs_output import Record, amount

Chunk = Mapping[str, str]

_UP = {"free", "job-busy", "job-exclusive", "job-sharing", "resv-exclusive", "busy"}
_CONSUMED = ("ncpus", "mem", "ngpus")


class Host(NamedTuple):
    up: bool
    idle: bool
    has: Mapping[str, float]  # what can be counted, over all its vnodes
    unused: Mapping[str, float]  # of that, what another job could get now
    labels: Mapping[str, set[str]]
    jobs: frozenset[str]
    queues: frozenset[str]  # to which its vnodes are tied
    partition: str | None
    shared: bool

    @property
    def cores(self) -> int:
        return int(self.has.get("ncpus", 0))


def partition_of(record: Record) -> str | None:
    """Which scheduler a vnode or queue belongs to."""
    return None if (name := record.get("partition")) == "pbs-default" else name


def _join(vnodes: list[Record]) -> Host:
    has, unused, labels = defaultdict[str, float](float), defaultdict[str, float](float), defaultdict(set)
    states: set[str] = set()
    taken = False
    for vnode in vnodes:
        states.update(vnode.get("state", "").split(","))
        assigned = vnode.get("resources_assigned", {})
        taken |= bool(amount(assigned.get("ncpus", "0")))
        for name, value in vnode.get("resources_available", {}).items():
            labels[name].update(str(value).lower().split(","))
            if (count := amount(str(value))) is not None:
                has[name] += count
                if vnode.get("state") == "free":
                    unused[name] += count - (amount(assigned.get(name, "0")) or 0)
    jobs = frozenset(re.findall(r"\d+(?:\[\d+\])?\.[^\s,/']+", str([vnode.get("jobs") for vnode in vnodes])))
    return Host(
        up=states <= _UP,
        idle=states == {"free"} and not (jobs or taken),
        has=dict(has),
        unused=dict(unused),
        labels=dict(labels),
        jobs=jobs,
        queues=frozenset(vnode["queue"] for vnode in vnodes if "queue" in vnode),
        partition=partition_of(vnodes[-1]),
        shared=not any(re.match("(default|force)_excl", vnode.get("sharing", "")) for vnode in vnodes),
    )


def chunks(select: str) -> list[tuple[int, Chunk]]:
    """`2:ncpus=4+mem=1gb` is two of one kind, and one of another."""
    found: list[tuple[int, Chunk]] = []
    for part in filter(None, select.split("+")):
        count = re.match(r"(\d+)(:|$)", part)
        found.append((int(count[1]) if count else 1, dict(re.findall(r"([^:=]+)=(\"[^\"]*\"|[^:]*)", part))))
    return found


def times_held(has: Mapping[str, float], chunk: Chunk) -> float:
    """How many such chunks fit into this much."""
    asked = {name: amount(chunk.get(name, "0")) for name in _CONSUMED}
    return min((has.get(name, 0) // count for name, count in asked.items() if count), default=math.inf)


class Hosts(dict[str, Host]):
    """From `pbsnodes -a -v`."""

    def __init__(self, vnodes: Mapping[str, Record]) -> None:
        self._of = {name: vnode.get("resources_available", {}).get("host", name) for name, vnode in vnodes.items()}
        groups = defaultdict(list)
        for name, vnode in vnodes.items():
            groups[self._of[name]].append(vnode)
        super().__init__((name, _join(group)) for name, group in groups.items())
        # Others, such as mpiprocs, play no part in placing a job.
        self._placed_by = {name for host in self.values() for name in host.labels}.difference(_CONSUMED)
        self._holding: dict[frozenset[tuple[str, str]], frozenset[str]] = {}
        self._sizes = defaultdict[tuple[tuple[str, float], ...], set[str]](set)
        for name, host in self.items():
            self._sizes[tuple((resource, host.has.get(resource, 0)) for resource in _CONSUMED)].add(name)

    def named_in(self, vnodes: str | None) -> set[str]:
        """The hosts of a list like `(n1[0]:ncpus=4+n1[1]:ncpus=4)+(n2:ncpus=4)`."""
        names = (part.strip("()").partition(":")[0] for part in (vnodes or "").split("+"))
        return {self._of[name] for name in names if name in self._of}

    def holding(self, chunk: Chunk) -> frozenset[str]:
        """The hosts that could, if they were idle."""
        key = frozenset(item for item in chunk.items() if item[0] in self._placed_by or item[0] in _CONSUMED)
        if key not in self._holding:
            self._holding[key] = frozenset(name for name, host in self.items() if self._holds(host, chunk))
        return self._holding[key]

    def most_held(self, names: frozenset[str], chunk: Chunk) -> float:
        """How many such chunks fit on the largest of these hosts."""
        fits = (times_held(dict(size), chunk) for size, alike in self._sizes.items() if not alike.isdisjoint(names))
        return max(fits, default=1)

    def _holds(self, host: Host, chunk: Chunk) -> bool:
        for name in chunk.keys() & self._placed_by:
            value = chunk[name].strip("\"'").lower()
            if value in host.labels.get(name, {"false", "0"}):
                continue
            if name in ("host", "vnode") or (count := amount(value)) is None or host.has.get(name, 0) < count:
                return False
        return bool(host.cores and times_held(host.has, chunk))


def granted_cores(exec_host: str) -> list[int]:
    """For each host of a job, from a list like `n1/0*4+n1/1+n2/0*4`."""
    cores = Counter[str]()
    for host, count in re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", exec_host):
        cores[host] += int(count or 1)
    return [max(count, 1) for count in cores.values()]
