"""The shapes that a pilot may have."""

import math
from itertools import pairwise

from gapfit.launcher.planner.model import Machine, Step
from gapfit.launcher.settings import Settings, capped
from gapfit.workspace.needs import Size
from gapfit.workspace.records import Budget, Gap, Reach

BLIND_LIMIT = 3600.0


def usable(seconds: float) -> float:
    """How much of a pilot's time limit payloads can count on, after its start and its end."""
    return seconds - min(60.0, seconds / 4)


def staircase(steps: list[Step], now: float) -> list[Gap]:
    """Steps as gaps: each says how many nodes are free for at least that long. The widest comes first."""
    gaps: dict[int | None, int] = {}
    total = 0
    for step in sorted(steps, key=lambda step: -(step.until or math.inf)):
        total += step.nodes
        gaps[None if step.until is None else max(0, int(step.until - now))] = total
    return [Gap(nodes, seconds) for seconds, nodes in reversed(gaps.items())]


class Limits:
    """The settings and the machine's rules, taken together."""

    def __init__(self, settings: Settings, machine: Machine) -> None:
        self._machine = machine
        self._caps = settings.limits
        self.trims = machine.trims
        self.blind = machine.blind and settings.backfill
        self.min_nodes = max(settings.min_nodes, machine.min_nodes)
        self.max_nodes = min(settings.max_nodes, machine.max_nodes or settings.max_nodes)
        self.max_pilots = min(settings.max_pilots, machine.max_pilots or settings.max_pilots)
        # Nobody can give nodes back to a job that they cannot see, unless the scheduler takes them.
        unseen = BLIND_LIMIT if self.blind and not machine.preemptible else math.inf
        self._most = max(
            self.round_down(min(settings.max_time, machine.max_seconds or math.inf, unseen)),
            machine.grain,
            machine.min_seconds,
        )
        widest = min(self.max_nodes, sum(size.nodes for size in machine.sizes))
        self.longest = max(map(self.cap, self.widths(widest, widest)), default=self._most)
        self.shortest = min(self._round_up(max(settings.min_time, machine.min_seconds)), self.longest)

    def round_down(self, seconds: float) -> float:
        return seconds // self._machine.grain * self._machine.grain

    def _round_up(self, seconds: float) -> float:
        return math.ceil(seconds / self._machine.grain) * self._machine.grain

    def cap(self, nodes: int) -> float:
        """The longest limit of a pilot this wide."""
        return self.round_down(min(capped(self._caps, nodes), self._most))

    def widths(self, wanted: int, most: int) -> list[int]:
        """Of each range of widths that has a cap of its own, the nearest to that wanted. The nearest comes first."""
        edges = [0, *(cap.max_nodes for cap in self._caps), most]
        ranges = [(max(low + 1, self.min_nodes), min(high, most)) for low, high in pairwise(edges)]
        nearest = [min(max(wanted, low), high) for low, high in ranges if low <= high]
        return sorted(nearest, key=lambda width: abs(width - wanted))

    def until(self, due: float, start: float) -> float:
        """The longest limit with which a job that starts then is out of the way of one that is due."""
        return self.round_down(due // self._machine.resolution * self._machine.resolution - start)

    def window(self, step: Step, now: float) -> float:
        """The longest limit with which a pilot would be started on these nodes."""
        if step.until is None:
            return self.longest
        return min(self.until(step.until, now + self._machine.latency), self.longest)

    def needed_for(self, time: float) -> float:
        """The shortest pilot that holds a payload of this estimate."""
        return max(self._round_up(min(time + 60, time * 4 / 3)), self.shortest)

    def reach(self, unspent: float | None) -> Reach:
        kinds = [(Size(it.cores, it.gpus, it.memory), min(it.nodes, self.max_nodes)) for it in self._machine.sizes]
        sizes = [[(size, nodes)] for size, nodes in kinds if self.min_nodes <= nodes]
        widest = max((nodes for _, nodes in kinds), default=0)
        caps = [(nodes, usable(self.cap(nodes))) for nodes in self.widths(widest, widest)]
        budget = None if unspent is None else Budget(unspent * 3600, self.min_nodes, self.shortest, self._machine.grain)
        return Reach(sizes, usable(self.longest), caps, budget)
