"""The demand that no pilot covers yet."""

import math
from collections.abc import Iterator

from gapfit.launcher.planner.model import Demand


class Backlog:
    def __init__(self, demand: list[Demand]) -> None:
        self._demand = demand
        self._left: dict[int, float] = {}  # by place in the demand, where that is not all of it

    def __bool__(self) -> bool:
        return self.first(10**9, math.inf) is not None

    def fits(self, cores: int, seconds: float) -> bool:
        """Including what is covered: a payload is not bound to a pilot until it starts."""
        return any(kind.cores <= cores and kind.time <= seconds for kind in self._demand)

    def first(self, cores: int, seconds: float) -> Demand | None:
        return next((self._demand[index] for index, _, _ in self._open(cores, seconds)), None)

    def nodes_for(self, cores: int, seconds: float, most: int) -> int:
        need = 0.0
        for _, count, each in self._open(cores, seconds):
            if (need := need + count * each) >= most:
                return most
        return math.ceil(round(need, 6))

    def cover(self, nodes: float, cores: int, seconds: float) -> None:
        for index, count, each in self._open(cores, seconds) if nodes > 0 else ():
            taken = min(count, nodes / each)
            self._left[index] = round(count - taken, 6)
            if (nodes := nodes - taken * each) < 1e-9:
                return

    def _open(self, cores: int, seconds: float) -> Iterator[tuple[int, float, float]]:
        """Of each kind that fits: its place, how many are left, and how much of a node each takes."""
        for index, kind in enumerate(self._demand):
            if kind.time <= seconds and kind.cores <= cores and (count := self._left.get(index, kind.count)) > 0:
                yield index, count, kind.weight / (cores // kind.cores)
