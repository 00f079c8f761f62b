"""How full a pilot is, in cores, GPUs and memory. It goes by totals: only rank 0 knows what runs on which node."""

import math
from collections import Counter

from gapfit.workspace.needs import Need, Sizes


class Tally:
    def __init__(self, sizes: Sizes) -> None:
        # For each resource, in the order of a Size. What is not known counts as none, and limits nothing.
        self._totals = [sum((size[kind] or 0) * count for size, count in sizes) for kind in range(3)]
        self._largest = [max(size[kind] or 0 for size, _ in sizes) for kind in range(3)]
        self._held: Counter[Need] = Counter()
        self._rooms: dict[Need, int] = {}

    def add(self, need: Need, count: int) -> None:
        if count:
            self._held[need] += count
            self._rooms.clear()

    def room(self, need: Need) -> int:
        """For how many more, by whichever resource runs out first."""
        if need in self._rooms:
            return self._rooms[need]
        room = math.inf
        for kind, total in enumerate(self._totals):
            if total and (beside := self._amount(need, kind)):
                free = total - sum(count * self._taken(it, kind, beside) for it, count in self._held.items())
                room = min(room, free / self._taken(need, kind, beside))
        return self._rooms.setdefault(need, math.floor(room + 1e-9))

    def heft(self, need: Need) -> float:
        """As how many cores one counts."""
        shares = (self._taken(need, kind, 1) / total for kind, total in enumerate(self._totals) if total)
        return round(max(shares) * self._totals[0], 9)

    def _amount(self, need: Need, kind: int) -> int:
        """For one rank."""
        return need[kind] if kind < 2 else max(need.memory, min(need.guess, self._largest[kind]))

    def _taken(self, need: Need, kind: int, beside: int) -> float:
        """What a node has left beside large ranks is of no use to others as large."""
        amount, node = self._amount(need, kind), self._largest[kind]
        each = node / (node // amount) if 1 < beside <= amount <= node else amount
        return min(each * need.ranks, self._totals[kind])
