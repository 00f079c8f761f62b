"""From what a Slurm job asks for to how many nodes it needs, which, and how much of each."""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from gapfit.launcher.batch.slurm_jobs import Request
from gapfit.launcher.batch.slurm_nodes import Node, Share, expand, megabytes, resources, satisfies
from gapfit.launcher.batch.slurm_site import Site, time_limit

_ENDLESS = 365 * 86400.0  # as Slurm itself counts a job without a limit


class Need(NamedTuple):
    nodes: int
    seconds: float
    hosts: frozenset[str]
    required: frozenset[str]
    share: Share | None  # of each node; None: all of it
    pieces: int = 0  # if not 0, it needs this many shares, and several can be on one node
    fewest: int = 1  # nodes, however its pieces lie
    density: int = 1  # of its shares that a whole node takes


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _gres(text: str) -> Counter[str]:
    return Counter(dict(resources(",".join(entry for entry in text.split(",") if entry.startswith("gres")))))


class _Asked:
    """A request in numbers."""

    def __init__(self, request: Request) -> None:
        totals = dict(re.findall(r"([^=,]+)=([^,]*)", request.totals))
        tasks, per_node = _number(request.tasks) or 1, _number(request.tasks_per_node)
        least = _number(totals.get("node", "")) or 1  # NumNodes is only Slurm's guess, and for a range it is the top
        memory, total = megabytes(request.min_memory), megabytes(totals.get("mem", ""))
        self._min_cpus = _number(request.min_cpus) or 1
        self._cpus = max(_number(request.cpus), self._min_cpus * least)
        self._cpu_memory = memory if total > memory * least else 0.0
        self._node_memory = memory - self._cpu_memory
        self._node_gres = _gres(request.node_gres)
        self._job_gres = _gres(request.job_gres) | Counter({k: n * tasks for k, n in _gres(request.task_gres).items()})
        self.fewest = max(least, math.ceil(tasks / per_node) if per_node else 1, len(expand(request.required)))
        self.fixed = bool(per_node) or 0 < _number(request.max_nodes) <= self.fewest
        by_node = self.fixed or self._node_memory or self._node_gres or self._job_gres
        self.pieces = 0 if by_node else self._cpus // self._min_cpus

    def share(self, nodes: int) -> Share:
        """Of each node, if it is spread over so many."""
        cores = math.ceil(self._cpus / nodes / self._min_cpus) * self._min_cpus
        if self.fixed:
            cores = math.ceil(self._cpus / nodes)
        gres = self._node_gres | Counter({kind: math.ceil(count / nodes) for kind, count in self._job_gres.items()})
        return Share(cores, self._node_memory or self._cpu_memory * cores, tuple(gres.items()))

    def nodes(self, size: Share, most: int) -> int:
        """How many of this size it takes. More than `most` means too many."""
        if self.fixed:
            return self.fewest
        counts = range(self.fewest, most + 1)
        return self.fewest + bisect_left(counts, True, key=lambda count: size.holds(self.share(count)))


class Needs:
    """Equal requests are worked out once, and nodes that are alike are judged together."""

    def __init__(self, site: Site, nodes: Iterable[Node]) -> None:
        self._site = site
        self._models: dict[tuple[Share, frozenset[str]], set[str]] = defaultdict(set)
        for node in nodes:
            self._models[node.size, node.features].add(node.name)
        self.of = cache(self._need)
        self._within = cache(self._models_within)
        self._hosts = cache(self._union)

    def _models_within(self, partition: str, features: str) -> dict[frozenset[str], Share]:
        hosts = self._site.partitions[partition].hosts
        return {
            found: size
            for (size, has), names in self._models.items()
            if (features in ("", "(null)") or satisfies(features, has)) and (found := hosts & names)
        }

    @staticmethod
    def _union(groups: tuple[frozenset[str], ...], excluded: str) -> frozenset[str]:
        return frozenset[str]().union(*groups) - expand(excluded)

    def _need(self, request: Request, excluded: str, name: str) -> Need | None:
        """None if the partition of that name cannot run it, as its nodes are now."""
        asked, partition, models = _Asked(request), self._site.partitions[name], self._within(name, request.features)
        longest = partition.max_seconds or _ENDLESS
        seconds = time_limit(request.min_time) or time_limit(request.time) or longest
        most = partition.max_nodes or len(partition.hosts)
        # Counted in the commonest nodes that will do, since those are the likeliest to be ours.
        for _, size in sorted(models.items(), key=lambda model: -len(model[0])):
            nodes = asked.nodes(size, most)
            share = asked.share(nodes)
            hosts = self._hosts(tuple(names for names, other in models.items() if other.holds(share)), excluded)
            if size.holds(share) and nodes <= min(most, len(hosts)):
                break
        else:
            return None
        if seconds > longest or not (required := expand(request.required)) <= hosts:
            return None
        takes_all_memory = not share.megabytes and self._site.says("SelectTypeParameters", "memory")
        if request.sharing not in ("OK", "YES") or not self._site.shares(partition) or takes_all_memory:
            return Need(nodes, seconds, hosts, required, None)
        piece = asked.share(asked.pieces or nodes)
        if not self._site.says("SelectTypeParameters", "memory"):
            piece = piece._replace(megabytes=0)
        density = size.times(piece) if asked.pieces else 1
        return Need(nodes, seconds, hosts, required, piece, asked.pieces, asked.fewest, density)
