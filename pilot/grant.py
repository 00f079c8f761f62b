"""What a pilot was granted, and how a worker's share of it is cut into slots."""

import re

from msgspec import Struct


class Grant(Struct, frozen=True):
    cores: list[int]  # for each worker, in rank order
    end: float | None  # when the allocation ends, in seconds since the epoch
    tied: bool
    direct: bool
    memory: int  # of each node, as asked for: not every site enforces that with a cgroup


def parse_cores(text: str) -> list[int]:
    """Counts with repeats, as Slurm writes them: `4(x2),1` is 4, 4 and 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(cores) for cores, repeats in runs for _ in range(int(repeats or 1))]


def cut_slots(cpus: list[int], neighbours: list[int], index: int) -> list[list[int]]:
    """The CPUs of each slot of one worker, given the slot counts of all the workers on its node.

    All CPUs are shared out, so that two pilots that each use part of a node do not crowd onto its first CPUs.
    With fewer CPUs than slots, nothing is pinned.
    """
    total, first = sum(neighbours), sum(neighbours[:index])
    slots = range(first, first + neighbours[index])
    if len(cpus) < total:
        return [[] for _ in slots]
    return [cpus[slot * len(cpus) // total : (slot + 1) * len(cpus) // total] for slot in slots]
