"""What a payload needs, what a node has, and how the one fits the other."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

NEVER = 10**12  # the width of what no number of nodes can hold


class Size(NamedTuple):
    """What a pilot has of one node. None is not known, and counts as enough."""

    cores: int
    gpus: int | None = None
    memory: int | None = None


Sizes = list[tuple[Size, int]]  # each with the number of such nodes


def least(sizes: Sizes) -> Size:
    """What all of these nodes have."""
    cores, *rest = zip(*(size for size, _ in sizes), strict=True)
    return Size(min(cores), *(min((it for it in amounts if it is not None), default=None) for amounts in rest))


class Need(NamedTuple):
    """The first three, and the guess, are for each rank."""

    cores: int = 1
    gpus: int = 0
    memory: int = 0
    ranks: int = 1
    nodes: int = 0  # 0: as many as it takes
    hosts: int = 0  # that it names
    guess: int = 0  # the memory that is kept for it, where that is more. It never decides what fits

    @property
    def together(self) -> int:
        """The ranks that one node must be able to hold."""
        return math.ceil(self.ranks / self.nodes) if self.nodes else 1

    def capacity(self, size: Size) -> int:
        """How many of its ranks such a node holds."""
        ranks = size.cores // self.cores
        if self.gpus and size.gpus is not None:
            ranks = min(ranks, size.gpus // self.gpus)
        if self.memory and size.memory is not None:
            ranks = min(ranks, size.memory // self.memory)
        return ranks

    def width(self, size: Size) -> int:
        """The fewest such nodes on which it can run."""
        if (capacity := self.capacity(size)) < self.together:
            return NEVER
        return self.nodes or max(math.ceil(self.ranks / capacity), self.hosts)

    def share(self, size: Size) -> float:
        """How many such nodes it fills, by whichever resource runs out first."""
        capacity, together = max(self.capacity(size), 1), self.together
        if self.guess and size.memory:
            capacity = max(min(capacity, size.memory // self.guess), 1)
        share = self.nodes / max(capacity // together, 1) if self.nodes else self.ranks / capacity
        return min(share, self.width(size))

    def fits(self, sizes: Iterable[tuple[Size, int]]) -> bool:
        able = [(capacity, count) for size, count in sizes if (capacity := self.capacity(size)) >= self.together]
        ranks, nodes = sum(capacity * count for capacity, count in able), sum(count for _, count in able)
        return ranks >= self.ranks and nodes >= max(self.nodes, self.hosts)

    def kept(self, sizes: Sizes) -> int:
        """The memory to set aside for each rank: the guess, or as much of it as still lets it fit these nodes.

        A pilot that turns out to have less than was thought sends it back.
        """
        most = self.guess
        if self.hosts:  # they may all name one, and then it would be failed and not sent back
            most = min(most, *((size.memory or 0) // self.ranks for size, _ in sizes))
        amounts = range(self.memory + 1, most + 1)
        return self.memory + bisect_left(amounts, True, key=lambda it: not self._replace(memory=it).fits(sizes))
