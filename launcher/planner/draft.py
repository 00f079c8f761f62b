"""A plan in the making: what is still free, wanted and affordable after the decisions so far."""

import math

from gapfit.launcher.planner.backlog import Backlog
from gapfit.launcher.planner.limits import Limits, usable
from gapfit.launcher.planner.model import Action, Held, Note, Phase, Snapshot, Step
from gapfit.launcher.planner.room import Ceiling
from gapfit.payload.units import format_duration, plural
from gapfit.workspace.needs import Size

ON_NODES = (Phase.RUNNING, Phase.DRAINING)


def describe(nodes: int, seconds: float) -> str:
    return f"{plural(nodes, 'node')} for {format_duration(seconds)}"


def _longest_first(step: Step) -> tuple[float, int]:
    return -(step.until or math.inf), step.cores


class Draft:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.now = snapshot.now
        self.settings = snapshot.settings
        self.limits = Limits(snapshot.settings, snapshot.machine)
        self.backlog = Backlog(snapshot.demand)
        self.sizes = {it.cores: Size(it.cores, it.gpus, it.memory) for it in snapshot.machine.sizes}
        self.budget = math.inf if snapshot.budget is None else snapshot.budget * 3600
        steps = snapshot.view.steps if self.settings.backfill else snapshot.machine.sizes
        self.steps = sorted((Step(step.nodes, step.cores, step.until) for step in steps), key=_longest_first)
        self.running = {pilot.id: pilot for pilot in snapshot.pilots if pilot.phase in ON_NODES}
        self.actions: list[Action] = []
        self.notes: list[Note] = []
        self.live = len(snapshot.pilots)
        self.unstarted = self.unsubmitted = 0
        self.promised = False  # some free nodes are left for a waiting job

    def size(self, cores: int) -> Size:
        """A pilot asks for its nodes by their cores, so those say what else it can count on."""
        return self.sizes.get(cores) or Size(cores)

    def size_of(self, pilot: Held) -> Size:
        return pilot.size or self.size(pilot.cores)

    def window(self, step: Step) -> float:
        return self.limits.window(step, self.now)

    def clip(self, ceiling: Ceiling) -> None:
        """Cut the steps to what others' jobs leave. The scheduler's own plans are a pass old."""
        spare = max(ceiling.nodes - sum(it.nodes for it in self.running.values() if it.end > ceiling.time), 0)
        cut = []
        for step in self.steps:
            if (step.until or math.inf) > ceiling.time:
                if step.nodes > spare:
                    cut.append(Step(step.nodes - spare, step.cores, ceiling.time))
                step.nodes, spare = min(step.nodes, spare), max(spare - step.nodes, 0)
        if ceiling.time <= self.now:
            self.promised = bool(cut)
        elif cut:
            self.steps = sorted(self.steps + cut, key=_longest_first)

    def occupy(self, nodes: int, cores: int, seconds: float, *, submitted: bool = False) -> bool:
        """Set nodes aside, from the shortest steps that will do. Returns whether there were enough."""
        if not self.settings.backfill:
            return True
        for step in reversed(self.steps):
            window = (step.until or math.inf) - self.now if submitted else self.window(step)
            if step.cores >= cores and window >= seconds:
                taken = min(nodes, step.nodes)
                step.nodes, nodes = step.nodes - taken, nodes - taken
        return not nodes

    def expect(self, nodes: int, cores: int, seconds: float, *, submitted: bool = False) -> None:
        """Count on a pilot that has not started."""
        self.backlog.cover(nodes, self.size(cores), nodes, usable(seconds))
        self.unstarted += 1
        self.unsubmitted += not submitted
