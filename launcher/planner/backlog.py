"""The demand that no pilot covers yet. Each question is about a pilot: its nodes' size, how many, and how long."""

import math
from collections.abc import Iterator

from gapfit.launcher.planner.model import Demand
from gapfit.workspace.needs import NEVER, Size

_ANY = Size(10**9)


class Backlog:
    def __init__(self, demand: list[Demand]) -> None:
        self._demand = demand
        self._left: dict[int, float] = {}  # by place in the demand, where that is not all of it
        self.groups = [kind for kind in demand if kind.need and kind.need.ranks > 1]

    def __bool__(self) -> bool:
        return self.first(_ANY, NEVER - 1, math.inf) is not None

    def fits(self, size: Size, nodes: int, seconds: float) -> bool:
        """Including what is covered: a payload is not bound to a pilot until it starts."""
        return any(kind.time <= seconds and kind.width(size) <= nodes for kind in self._demand)

    def first(self, size: Size, nodes: int, seconds: float) -> Demand | None:
        for _, kind, _ in self._open(size, nodes, seconds):
            return kind
        return None

    def wide(self, size: Size, nodes: int, seconds: float) -> Demand | None:
        """The first that needs several nodes, unless more urgent work comes before it."""
        urgent = -math.inf
        for _, kind, _ in self._open(size, nodes, seconds) if self.groups else ():
            if kind.priority < (urgent := max(urgent, kind.priority)):
                break
            if kind.width(size) > 1:
                return kind
        return None

    def nodes_for(self, size: Size, nodes: int, seconds: float, most: int) -> int:
        need, widest = 0.0, 0
        for _, kind, count in self._open(size, nodes, seconds):
            if (need := need + count * kind.load(size)) >= most:
                return most
            widest = max(widest, kind.width(size))
        return min(max(math.ceil(round(need, 6)), widest), most)

    def cover(self, spare: float, size: Size, nodes: int, seconds: float) -> None:
        """`spare` of its nodes are free for the demand."""
        for index, kind, count in self._open(size, nodes, seconds) if spare > 0 else ():
            each = kind.load(size)
            taken = min(count, spare / each)
            self._left[index] = round(count - taken, 6)
            if (spare := spare - taken * each) < 1e-9:
                return

    def _open(self, size: Size, nodes: int, seconds: float) -> Iterator[tuple[int, Demand, float]]:
        """Each kind that fits, with its place and how many are left."""
        for index, kind in enumerate(self._demand):
            fits = kind.time <= seconds and (kind.need.width(size) <= nodes if kind.need else kind.cores <= size.cores)
            if fits and (count := self._left.get(index, kind.count)) > 0:
                yield index, kind, count
