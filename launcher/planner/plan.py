"""Which pilots to prepare, submit and cancel.

Demand is first set against the pilots that exist. What is left is fitted into the free steps, longest step first,
because the scheduler may give a short pilot the nodes that a long one needed. In queue mode every node counts as free.
"""

import math
from copy import copy

from gapfit.launcher.planner.limits import Limits, usable
from gapfit.launcher.planner.model import Cancel, Demand, Held, Note, Phase, Plan, Prepare, Snapshot, Step, Submit
from gapfit.payload.units import format_duration, plural

USUAL_NODES = 4  # pilots are kept small, since losing a rank loses them whole, but not cut finer than this


def _shape(nodes: int, seconds: float) -> str:
    return f"{plural(nodes, 'node')} for {format_duration(seconds)}"


class _Pool:
    """The demand that no pilot covers yet."""

    def __init__(self, demand: list[Demand]) -> None:
        self._all = [copy(kind) for kind in demand]

    def __bool__(self) -> bool:
        return any(kind.count > 0 for kind in self._all)

    def fitting(self, cores: int, seconds: float) -> list[Demand]:
        """Including what is covered: a payload is not bound to a pilot until it starts."""
        return [kind for kind in self._all if kind.cores <= cores and kind.time <= seconds]

    def nodes_for(self, cores: int, seconds: float) -> int:
        need = sum(kind.count * kind.weight / (cores // kind.cores) for kind in self.fitting(cores, seconds))
        return math.ceil(round(need, 6))

    def cover(self, nodes: float, cores: int, seconds: float) -> None:
        for kind in self.fitting(cores, seconds):
            each = kind.weight / (cores // kind.cores)
            taken = min(kind.count, max(nodes, 0) / each)
            kind.count = round(kind.count - taken, 6)
            nodes -= taken * each


class _Planner:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.settings = snapshot.settings
        self.limits = Limits(snapshot.settings, snapshot.machine)
        self.pool = _Pool(snapshot.demand)
        self.budget = math.inf if snapshot.budget is None else snapshot.budget * 3600
        steps = snapshot.view.steps if self.settings.backfill else snapshot.machine.sizes
        self.steps = sorted(map(copy, steps), key=lambda step: (-(step.until or math.inf), step.cores))
        self.plan = Plan([], [], {})
        self.waiting = 0

    def window(self, step: Step) -> float:
        return self.limits.window(step, self.snapshot.now)

    def occupy(self, nodes: int, cores: int, seconds: float, *, submitted: bool = False) -> bool:
        """Set nodes aside, from the shortest steps that will do. Returns whether there were enough."""
        if not self.settings.backfill:
            return True
        for step in reversed(self.steps):
            window = (step.until or math.inf) - self.snapshot.now if submitted else self.window(step)
            if step.cores >= cores and window >= seconds:
                taken = min(nodes, step.nodes)
                step.nodes, nodes = step.nodes - taken, nodes - taken
        return not nodes

    def keep(self, nodes: int, cores: int, seconds: float) -> None:
        self.pool.cover(nodes, cores, usable(seconds))
        self.waiting += 1

    def review_queued(self, pilot: Held) -> None:
        fits = self.occupy(pilot.nodes, pilot.cores, pilot.seconds, submitted=True)
        if not self.pool.fitting(pilot.cores, usable(pilot.seconds)):
            self.plan.actions.append(Cancel(pilot.id, "no work is left for it"))
        elif self.settings.backfill and pilot.waited > self.settings.start_timeout:
            reason = f"it did not start within {format_duration(self.settings.start_timeout)}"
            self.plan.actions.append(Cancel(pilot.id, reason))
        elif not fits and pilot.waited > 2 * self.settings.poll + self.snapshot.machine.latency:
            self.plan.actions.append(Cancel(pilot.id, "its gap has closed"))
        else:
            self.keep(pilot.nodes, pilot.cores, pilot.seconds)

    def refit(self, pilot: Held) -> None:
        """Staging took time, so take the most of its shape that the gaps still allow."""
        shapes, free = [], 0
        for step in self.steps:
            if step.cores >= pilot.cores:
                free += step.nodes
                nodes, seconds = min(free, pilot.nodes), min(self.window(step), pilot.seconds)
                allowed = nodes >= self.limits.min_nodes and seconds >= self.limits.shortest
                if allowed and self.pool.fitting(pilot.cores, usable(seconds)):
                    shapes.append((nodes * seconds, nodes, seconds))
        if not shapes:
            self.plan.actions.append(Cancel(pilot.id, "its gap closed, or its work went, while it was prepared"))
            return
        _, nodes, seconds = max(shapes)
        shrunk = (nodes, seconds) != (pilot.nodes, pilot.seconds)
        reason = _shape(nodes, seconds) + f", shrunk from {_shape(pilot.nodes, pilot.seconds)}" * shrunk
        self.plan.actions.append(Submit(pilot.id, nodes, seconds, reason))
        self.occupy(nodes, pilot.cores, seconds)
        self.keep(nodes, pilot.cores, seconds)

    def full(self, live: int) -> str | None:
        settings = self.settings
        if live >= self.limits.max_pilots:
            return f"{plural(live, 'pilot')} alive, which is as many as are allowed (`max_pilots`)"
        if self.waiting >= (settings.max_queued or 4):
            return f"{plural(self.waiting, 'pilot')} waiting to start, which is `max_queued`"
        if self.snapshot.staging_out >= settings.max_staging_out:
            return f"{plural(self.snapshot.staging_out, 'pilot')} staging out, which is `max_staging_out`"
        return None

    def length(self, cores: int, window: float) -> float:
        """The whole window, unless that leaves no budget for the other free nodes that have work."""
        if self.budget == math.inf:
            return window
        nodes = min(sum(step.nodes for step in self.steps), self.pool.nodes_for(cores, self.limits.longest))
        most = min(window, self.limits.round_down(self.budget / self.limits.min_nodes))
        first = next((kind.time for kind in self.pool.fitting(cores, usable(most)) if kind.count), 0.0)
        share = self.limits.round_down(self.budget / max(nodes, self.limits.min_nodes))
        return min(window, max(share, self.limits.needed_for(first)))

    def fill(self, step: Step, live: int) -> Prepare | None:
        """One more pilot, on this step's nodes and on longer ones that were too few for a pilot of their own."""
        limits, cores, window = self.limits, step.cores, self.window(step)
        free = sum(other.nodes for other in self.steps if other.cores == cores and self.window(other) >= window)
        if window < limits.shortest or free < limits.min_nodes or not self.pool.nodes_for(cores, usable(window)):
            return None
        seconds = self.length(cores, window)
        wanted = min(free, self.pool.nodes_for(cores, usable(seconds)))
        machine = sum(size.nodes for size in self.snapshot.machine.sizes)
        usual = max(USUAL_NODES, math.ceil(machine / limits.max_pilots), math.ceil(wanted / (limits.max_pilots - live)))
        nodes = int(min(max(min(wanted, usual), limits.min_nodes), limits.max_nodes, self.budget / seconds))
        if not wanted or nodes < limits.min_nodes:
            self.note("the rest of the budget is set aside for live pilots, or is too small for another")
            return None
        self.budget -= nodes * seconds
        self.occupy(nodes, cores, window)
        self.keep(nodes, cores, seconds)
        return Prepare(nodes, cores, seconds, _shape(nodes, seconds))

    def note(self, text: str) -> None:
        if Note(text, text) not in self.plan.notes:
            self.plan.notes.append(Note(text, text))

    def explain_gaps(self) -> None:
        free = [step for step in self.steps if step.nodes]
        longest = max(map(self.window, free), default=0)
        if not free:
            self.note("no more nodes are free")
        elif longest < self.limits.shortest:
            gap, least = format_duration(max(longest, 0)), format_duration(self.limits.shortest)
            self.note(f"the longest free gap allows a pilot of {gap}, and `min_time` is {least}")
        elif sum(step.nodes for step in free) < self.limits.min_nodes:
            self.note(f"fewer nodes are free than `min_nodes`, which is {self.limits.min_nodes}")
        else:
            self.note(f"what waits fits no free gap: the longest gives payloads {format_duration(usable(longest))}")

    def grow(self, live: int) -> None:
        for step in self.steps:
            while self.pool and not self.full(live) and (action := self.fill(step, live)):
                self.plan.actions.append(action)
                live += 1
        if self.pool and (reason := self.full(live)):
            self.note(reason)
        elif self.pool and not self.plan.notes:
            self.explain_gaps()


def plan(snapshot: Snapshot) -> Plan:
    planner = _Planner(snapshot)
    for pilot in sorted(snapshot.pilots, key=lambda pilot: (-pilot.phase.value, -pilot.seconds)):
        if pilot.phase == Phase.RUNNING:
            planner.pool.cover(pilot.nodes - pilot.busy, pilot.cores, pilot.seconds)
        elif pilot.phase == Phase.QUEUED:
            planner.review_queued(pilot)
        elif pilot.phase == Phase.STAGED:
            planner.refit(pilot)
        elif pilot.phase == Phase.STAGING:
            planner.occupy(pilot.nodes, pilot.cores, pilot.seconds)
            planner.keep(pilot.nodes, pilot.cores, pilot.seconds)
    planner.grow(len(snapshot.pilots))
    return planner.plan
