"""Others' jobs on Torque, as the planner sees them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from gapfit.launcher.batch.base import pilot_named
from gapfit.launcher.batch.torque_status import Entry, Node, has_features
from gapfit.launcher.batch.zones import Occupancy, Wanted

NEEDED = "resources_default.neednodes"  # the property that ties a queue to its nodes


def occupancy(nodes: list[Node], jobs: list[Entry], prefix: str) -> Occupancy:
    """A node that a pilot shares with others' jobs would not be free without it, and so counts as theirs."""
    numbers = {job.id: pilot for job in jobs if (pilot := pilot_named(job.name, prefix)) is not None}
    limits = {job.id: job.end or math.inf for job in jobs}
    ours, ends = defaultdict(set), {}
    for node in nodes:
        if others := [limits.get(job, math.inf) for job in node.jobs if job not in numbers]:
            if node.up and max(others) < math.inf:
                ends[node.name] = max(others)
        elif node.jobs:
            ours[numbers[next(iter(node.jobs))]].add(node.name)
    return Occupancy({node.name for node in nodes if node.open and not node.jobs}, ours, ends)


def _needs(job: Entry, nodes: list[Node], features: str) -> tuple[int, frozenset[str]]:
    """From a request like `2:ppn=8:fast+n7`, or a count of processors."""
    allowed = [node for node in nodes if node.up and has_features(node, features)]
    processors = next((job.resources[name] for name in ("procs", "ncpus", "size") if name in job.resources), "")
    if "nodes" not in job.resources and processors.isdecimal() and allowed:
        return math.ceil(int(processors) / max(it.cores for it in allowed)), frozenset(it.name for it in allowed)
    count, hosts = 0, set[str]()
    for part in job.resources.get("nodes", "1").partition("#")[0].split("+"):
        words = part.split(":")
        count += int(words.pop(0)) if words[0].isdecimal() else 1
        least = {name: int(number) for name, number in re.findall(r"\b(ppn|gpus)=(\d+)", part)}
        named = ":".join(word for word in words if "=" not in word and word not in ("shared", "exclusive_process"))
        big = (it for it in allowed if it.cores >= least.get("ppn", 1) and it.gpus >= least.get("gpus", 0))
        hosts.update(node.name for node in big if has_features(node, named))
    return count, frozenset(hosts)


def wanted(jobs: list[Entry], nodes: list[Node], queues: Mapping[str, Mapping[str, str]]) -> Iterator[Wanted]:
    known: dict[str, tuple[int, frozenset[str]]] = {}
    for job in jobs:
        queue = queues.get(job.queue, {})
        if queue.get("started") != "False":
            shape = " ".join([job.queue, *(f"{name}={it}" for name, it in job.resources.items() if name != "walltime")])
            if shape not in known:
                known[shape] = _needs(job, nodes, f"{queue.get(NEEDED, '')}:{job.resources.get('feature', '')}")
            count, hosts = known[shape]
            yield Wanted(job.id, count, job.seconds, f"{job.owner} {shape} {job.seconds:g}", hosts)
