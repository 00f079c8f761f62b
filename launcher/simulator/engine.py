"""The simulated machine, with the launcher's planner at work on it.

The planner is asked `lag` after the first change that it has not seen, as a launcher that polls would ask it. It gets
what a user of a real machine can see. True run times stay here, in the list of events.
"""

import itertools
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, NamedTuple

from gapfit.launcher.planner.limits import Limits, usable
from gapfit.launcher.planner.model import (
    Cancel,
    Claim,
    Held,
    Machine,
    Phase,
    Plan,
    Prepare,
    Snapshot,
    Step,
    Submit,
    Trim,
    View,
    Waiting,
    Work,
)
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.settings import Settings
from gapfit.launcher.simulator.easy import Easy
from gapfit.launcher.simulator.mixes import MIXES, Mix, Simulated, Supply
from gapfit.launcher.simulator.model import LoggedJob, Replay, Span
from gapfit.workspace.records import Sample

LANES = 8  # the nodes of a wider pilot run in this many groups, each in step
UNSEEN = "before the next poll"


class Delays(NamedTuple):
    boot: float = 60.0  # a pilot does no work for this long
    lag: float = 60.0
    save: float = 120.0  # what a payload loses by a checkpoint


RULES = Delays()


class _Pilot:
    def __init__(self, number: int, nodes: int, start: float, seconds: float) -> None:
        self.id, self.name, self.nodes, self.busy = number, f"p{number}", nodes, nodes
        self.start, self.seconds, self.end = start, seconds, start + seconds
        self.work: dict[int, Work] = {}  # by lane
        self.payloads: dict[int, Simulated] = {}


class _Simulation:
    def __init__(
        self,
        jobs: list[LoggedJob],
        nodes: int,
        settings: Settings,
        mix: Mix | None,
        seed: int,
        delays: Delays,
        planner: Callable[[Snapshot], Plan],
    ) -> None:
        self.jobs, self.nodes, self.settings, self.delays, self.planner = jobs, nodes, settings, delays, planner
        self.machine = Machine([Step(nodes, 1)])
        self.scheduler = Easy(nodes)
        self.longest = Limits(settings, self.machine).longest
        self.supply = Supply(mix, seed, delays.save, usable(self.longest)) if mix else None
        self.saves = bool(mix and mix.checkpoint)
        self.result = Replay([], [], [], [], [], [])
        self.now, self.closes = jobs[0].submit, jobs[-1].submit
        self.events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self.numbers, self.pilot_numbers = itertools.count(), itertools.count(1)
        self.starts: dict[str, float] = {}
        self.pilots: dict[int, _Pilot] = {}
        self.submitted: deque[float] = deque()
        self.claims: dict[str, Claim] = {}
        self.changed = self.polling = False

    def at(self, time: float, call: Callable[..., None], *arguments: object) -> None:
        heappush(self.events, (time, next(self.numbers), call, arguments))

    def run(self) -> Replay:
        events = self.events
        for index, job in enumerate(self.jobs):
            self.at(job.submit, self.arrive, Waiting(str(index), job.nodes, job.request, str(index)))
        while events:
            self.now, _, call, arguments = heappop(events)
            call(*arguments)
            if self.changed and not (events and events[0][0] == self.now):
                self.schedule()
                self.sample(UNSEEN)
                self.wake()
        for index, job in enumerate(self.jobs):
            self.result.natives.append(Span(job.id, job.nodes, start := self.starts[str(index)], start + job.run))
        self.result.samples.append(Sample(self.closes, 0, 0, 0, "the log ends"))
        return self.result

    def arrive(self, job: Waiting) -> None:
        self.scheduler.waiting.append(job)
        self.changed = True

    def finish(self, job: Waiting) -> None:
        self.scheduler.finish(job, self.starts[job.id])
        self.changed = True

    def schedule(self) -> None:
        self.changed = False
        for job in self.scheduler.schedule(self.now):
            self.starts[job.id] = self.now
            self.at(self.now + self.jobs[int(job.id)].run, self.finish, job)

    def sample(self, cause: str) -> None:
        samples, idle, ours = self.result.samples, self.scheduler.free, sum(it.nodes for it in self.pilots.values())
        if cause == UNSEEN and samples and idle <= samples[-1].idle:
            cause = samples[-1].cause
        sample = Sample(self.now, self.nodes - idle - ours, ours, idle, cause if self.supply else "no pilots")
        if self.now < self.closes and not (samples and samples[-1][1:] == sample[1:]):
            samples.append(sample)

    def wake(self) -> None:
        if self.supply and not self.polling and self.now + self.delays.lag < self.closes:
            self.polling = True
            self.at(self.now + self.delays.lag, self.poll)

    def poll(self) -> None:
        """As in the launcher, a pilot is prepared by one plan, and submitted by the next."""
        self.polling = False
        self.schedule()
        while self.submitted and self.submitted[0] <= self.now - 3600:
            self.submitted.popleft()
        staged: list[Held] = []
        while True:
            actions, notes, self.claims = self.planner(self.snapshot(staged))
            staged = []
            for action in actions:
                match action:
                    case Prepare(nodes, cores, seconds):
                        staged.append(Held(next(self.pilot_numbers), Phase.STAGED, nodes, cores, seconds))
                    case Submit(number, nodes, seconds):
                        self.schedule()
                        self.launch(number, nodes, seconds)
                    case Trim(number, seconds):
                        pilot = self.pilots[number]
                        pilot.seconds = min(pilot.seconds, seconds)
                        pilot.end = pilot.start + pilot.seconds
                        self.scheduler.trim(number, pilot.end)
                        self.at(pilot.end, self.end, pilot, True)
                    case Cancel(number, _, given_back) if number in self.pilots:
                        pilot = self.pilots[number]
                        self.result.given_back.extend([Span(pilot.name, pilot.nodes, self.now, pilot.end)] * given_back)
                        self.end(pilot)
            if actions:
                self.schedule()
                self.wake()
            if not staged:
                break
        self.sample(notes[0].cause if notes and not actions else UNSEEN)
        if len(self.submitted) >= self.settings.max_submissions:
            self.at(self.submitted[0] + 3600, self.wake)

    def snapshot(self, staged: list[Held]) -> Snapshot:
        assert self.supply
        now, view = self.now, View(self.scheduler.steps(), self.scheduler.queue())
        pilots = [
            Held(
                it.id, Phase.RUNNING, it.nodes, 1, it.end - now, it.busy, 0.0, it.start, it.end, tuple(it.work.values())
            )
            for it in self.pilots.values()
        ]
        demand, made = self.supply.demand(), len(self.submitted)
        return Snapshot(now, self.settings, self.machine, view, demand, pilots + staged, 0, None, made, self.claims)

    def launch(self, number: int, nodes: int, seconds: float) -> None:
        self.submitted.append(self.now)
        if self.scheduler.admit(number, nodes, self.now + seconds):
            pilot = self.pilots[number] = _Pilot(number, nodes, self.now, seconds)
            self.at(min(pilot.end, self.closes), self.end, pilot, True)
            self.at(self.now + self.delays.boot, self.boot, pilot)

    def boot(self, pilot: _Pilot) -> None:
        lanes = min(pilot.nodes, LANES)
        for lane in range(lanes) if pilot.id in self.pilots else ():
            self.feed(pilot, lane, (pilot.nodes + lane) // lanes)

    def feed(self, pilot: _Pilot, lane: int, nodes: int) -> None:
        assert self.supply
        left, age = pilot.end - self.now, self.now - pilot.start
        if payload := self.supply.take(left, age, gambles=pilot.seconds < self.longest):
            pilot.payloads[lane], pilot.work[lane] = payload, Work(nodes, self.now, payload.shape.time, self.saves)
            self.at(self.now + payload.run, self.complete, pilot, lane, nodes)
            return
        pilot.busy -= nodes
        if pilot.busy:
            self.wake()
        else:
            self.end(pilot)

    def complete(self, pilot: _Pilot, lane: int, nodes: int) -> None:
        assert self.supply
        if payload := pilot.payloads.pop(lane, None):
            self.supply.succeed(payload)
            self.result.work.append(Span(pilot.name, nodes, pilot.work.pop(lane).started, self.now))
            self.feed(pilot, lane, nodes)

    def end(self, pilot: _Pilot, expired: bool = False) -> None:
        assert self.supply
        if self.pilots.pop(pilot.id, None):
            for lane, work in pilot.work.items():
                kept = max(self.now - work.started - self.delays.save, 0) if self.saves else 0.0
                self.result.cut.append(Span(pilot.name, int(work.nodes), work.started + kept, self.now))
                if kept:
                    self.result.work.append(Span(pilot.name, int(work.nodes), work.started, work.started + kept))
                self.supply.give_back(pilot.payloads.pop(lane), self.now - work.started, kept, expired=expired)
            self.scheduler.release(pilot.id)
            self.result.pilots.append(Span(pilot.name, pilot.nodes, pilot.start, self.now))
            self.changed = True


def replay(
    jobs: list[LoggedJob],
    nodes: int,
    settings: Settings,
    mix: Mix | str | None,
    seed: int,
    *,
    delays: Delays = RULES,
    planner: Callable[[Snapshot], Plan] = plan,
) -> Replay:
    """Pilots run from the first submission to the last. With no `mix` there are none."""
    return _Simulation(jobs, nodes, settings, MIXES[mix] if isinstance(mix, str) else mix, seed, delays, planner).run()
