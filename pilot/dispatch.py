"""Which payload goes to which worker. No I/O: orders and reports go in, orders and events come out.

Payloads go by priority, then widest and longest first. Free cores are filled evenly. A worker that finishes
payloads quickly also gets about as many in advance as it finished in the last moment, so that it never waits
for rank 0. If the first payload fits nowhere, one worker is kept for it, and others may use only the cores of that
worker which it will not need. A checkpoint payload is told to save its grace before the deadline.
"""

import math
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from gapfit.pilot import records
from gapfit.pilot.records import Assignment, Event, Finished, Order, Report, Returned

LOOKAHEAD = 0.3  # seconds of work that a worker holds in advance


class Lane(NamedTuple):
    """Payloads that are alike to the dispatcher. Lanes sort in the order in which they are served."""

    minus_priority: int
    suspect: bool
    minus_cores: int
    minus_time: float
    company: int


class Worker:
    __slots__ = ("cores", "load", "origins", "pace", "paced_at", "rank")

    def __init__(self, rank: int, cores: int) -> None:
        self.rank = rank
        self.cores = cores
        self.load = 0  # cores of what it runs and holds
        self.pace = 0.0  # cores that it freed lately, fading over LOOKAHEAD
        self.paced_at = 0.0
        self.origins: set[int] = set()


class Dispatcher:
    def __init__(self, cores: list[int], deadline: float | None) -> None:
        self.orders: defaultdict[int, list[Order]] = defaultdict(list)
        self.events: list[Event] = []
        self.fault: str | None = None
        self._workers = [Worker(rank, count) for rank, count in enumerate(cores)]
        self._widest = max(cores)
        self._deadline = math.inf if deadline is None else deadline
        self._hungry = dict.fromkeys(self._workers)  # those that may have room, as an ordered set
        self._alive = len(cores)
        self._lanes: dict[Lane, deque[Assignment]] = {}
        self._order: list[Lane] = []
        self._placed: dict[int, tuple[Worker, Assignment]] = {}
        self._suspects: dict[int, int] = {}  # the company of those placed payloads that have one
        self._unwanted: set[int] = set()
        self._graces: dict[int, float] = {}  # of the placed checkpoint payloads that were not yet told to save
        self._longest_grace = 0.0  # at least that of any of those
        self._origins: dict[int, records.Define] = {}
        self._kept: Worker | None = None
        self._overtakers: dict[int, int] = {}  # the cores of what was put on that worker since
        self._draining = False
        self._stop: records.Stop | None = None

    @property
    def idle(self) -> bool:
        return not (self._placed or self._lanes)

    @property
    def done(self) -> bool:
        return not self._alive

    def obey(self, order: Order) -> None:
        match order:
            case records.Assign(assignments):
                for assignment in assignments:
                    self._lane(assignment).append(assignment)
            case records.Define(number):
                self._origins[number] = order
            case records.Recall(ids) | records.Kill(ids):
                self._withdraw(set(ids))
                for rank, placed in self._by_rank(ids):
                    self._unwanted.update(placed)
                    self.orders[rank].append(type(order)(placed))
            case records.Signal(ids, number):
                for rank, placed in self._by_rank(ids):
                    self.orders[rank].append(records.Signal(placed, number))
            case records.Drain() if not self._draining:
                self._draining = True
                self.obey(records.Recall(list(self._placed)))
            case records.Stop() if self._stop is None:
                self._draining, self._stop = True, order
                for worker in self._workers:
                    self.orders[worker.rank].append(order)
            case records.Stop() if self._stop and order.grace < self._stop.grace:
                self._stop = order
                for rank in {worker.rank for worker, assignment in self._placed.values() if assignment.grace}:
                    self.orders[rank].append(order)

    def shorten(self, deadline: float) -> None:
        self._deadline = min(self._deadline, deadline)

    def orphan(self) -> None:
        """Nobody would give its nodes back now, so it lets go of them as soon as it can without losing work."""
        self.events.append(records.Orphaned())
        self.obey(records.Drain())
        self._save(list(self._graces), expired=False)

    def hear(self, rank: int, report: Report, now: float) -> None:
        worker = self._workers[rank]
        worker.pace *= math.exp(min(0.0, worker.paced_at - now) / LOOKAHEAD)
        worker.paced_at = now
        self._hungry[worker] = None
        for event in reversed(report.events):  # so that what comes back keeps its order
            if isinstance(event, Returned):
                wanted = event.id not in self._unwanted
                assignment = self._unplace(event.id)
                worker.pace = 0.0
                if wanted:
                    self._lane(assignment).appendleft(assignment)
                else:
                    self.events.append(event)
        for event in report.events:
            if isinstance(event, Finished):
                cores = self._unplace(event.id).cores
                worker.pace += cores * (event.wall < LOOKAHEAD)
            if not isinstance(event, Returned):
                self.events.append(event)
        self._alive -= report.last
        if report.fault:
            self.fault = self.fault or report.fault
            self.obey(records.Stop())

    def advance(self, now: float, *, hold: bool = False) -> None:
        """Return what can no longer run here, and place what can, unless told to hold it."""
        if now >= self._deadline:
            self.obey(records.Stop(expired=True, grace=0.0))
        elif now + self._longest_grace >= self._deadline:
            self._save([n for n, grace in self._graces.items() if now + grace >= self._deadline], expired=True)
            self._longest_grace = max(self._graces.values(), default=0.0)
        for lane in self._order[:]:
            if self._draining or now - lane.minus_time > self._deadline or -lane.minus_cores > self._widest:
                self.events += [Returned(assignment.id, assignment.turn) for assignment in self._lanes[lane]]
                self._close(lane)
        if self._draining and not self._placed:
            self.obey(records.Stop())
        if self._order and self._hungry and not hold:
            self._place_all()

    def _save(self, ids: list[int], *, expired: bool) -> None:
        for rank, placed in self._by_rank(ids):
            self.orders[rank].append(records.Save(placed, expired))
        for number in ids:
            self._unwanted.add(number)
            del self._graces[number]

    def _lane(self, assignment: Assignment) -> deque[Assignment]:
        company = assignment.company
        lane = Lane(-assignment.priority, company > 0, -assignment.cores, -assignment.time, company)
        if lane not in self._lanes:
            self._lanes[lane] = deque()
            insort(self._order, lane)
        return self._lanes[lane]

    def _close(self, lane: Lane) -> None:
        del self._lanes[lane]
        self._order.remove(lane)

    def _withdraw(self, ids: set[int]) -> None:
        for lane, queue in list(self._lanes.items()):
            self.events += [Returned(assignment.id, assignment.turn) for assignment in queue if assignment.id in ids]
            self._lanes[lane] = deque(assignment for assignment in queue if assignment.id not in ids)
            if not self._lanes[lane]:
                self._close(lane)

    def _by_rank(self, ids: list[int]) -> Iterator[tuple[int, list[int]]]:
        ranks = defaultdict(list)
        for number in ids:
            if number in self._placed:
                ranks[self._placed[number][0].rank].append(number)
        return iter(ranks.items())

    def _unplace(self, number: int) -> Assignment:
        worker, assignment = self._placed.pop(number)
        worker.load -= assignment.cores
        self._suspects.pop(number, None)
        self._overtakers.pop(number, None)
        self._graces.pop(number, None)
        self._unwanted.discard(number)
        return assignment

    def _place_all(self) -> None:
        """Serve the first lane that can be served, to the end, then the next."""
        blocked: Lane | None = None
        for lane in self._order[:]:
            self._place_lane(lane, blocked)
            if self._lanes[lane]:
                if blocked is None and -lane.minus_cores > 1 and not lane.suspect:
                    blocked = lane
                    self._keep_for(-lane.minus_cores)
                if lane.suspect or not self._hungry:
                    return  # a suspect waits for the pilot to empty
            else:
                self._close(lane)

    def _keep_for(self, cores: int) -> None:
        if self._kept is None or self._kept.cores < cores:
            able = (worker for worker in self._workers if worker.cores >= cores)
            self._kept = max(able, key=lambda worker: worker.cores - worker.load)
            self._overtakers = {}

    def _place_lane(self, lane: Lane, blocked: Lane | None) -> None:
        queue, cores = self._lanes[lane], -lane.minus_cores
        for ahead in (0, 1):
            turns = deque(worker for worker in self._hungry if worker.cores >= cores)
            while queue and turns and self._admits(lane):
                worker = turns.popleft()
                room = worker.cores - worker.load + ahead * int(worker.pace)
                overtakes = blocked is not None and worker is self._kept
                if blocked is not None and overtakes:
                    room = min(room, worker.cores + blocked.minus_cores - sum(self._overtakers.values()))
                if room >= cores:
                    assignment = queue.popleft()
                    self._place(worker, assignment)
                    turns.append(worker)
                    if overtakes:
                        self._overtakers[assignment.id] = cores
                    elif worker is self._kept:
                        self._kept = None
                elif worker.load >= worker.cores + int(worker.pace):
                    del self._hungry[worker]

    def _admits(self, lane: Lane) -> bool:
        if not (lane.suspect or self._suspects):
            return True
        return len(self._placed) < min((lane.company or math.inf, *self._suspects.values()))

    def _place(self, worker: Worker, assignment: Assignment) -> None:
        worker.load += assignment.cores
        self._placed[assignment.id] = worker, assignment
        if assignment.company:
            self._suspects[assignment.id] = assignment.company
        if assignment.grace:
            self._graces[assignment.id] = assignment.grace
            self._longest_grace = max(self._longest_grace, assignment.grace)
        orders = self.orders[worker.rank]
        if assignment.origin not in worker.origins:
            worker.origins.add(assignment.origin)
            orders.append(self._origins[assignment.origin])
        if orders and isinstance(last := orders[-1], records.Assign):
            last.assignments.append(assignment)
        else:
            orders.append(records.Assign([assignment]))
