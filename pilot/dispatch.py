"""Which payload goes to which worker. No I/O: orders and reports go in, orders and events come out.

Payloads go by priority, then widest and longest first. Free cores are filled evenly. A worker that finishes
payloads quickly also gets about as many in advance as it finished in the last moment, so that it never waits
for rank 0. A group is placed only when all its ranks can start at once. If the first payload fits nowhere, workers are
kept for it, and others may use only the room there that it will not need. A checkpoint payload is told to save its
grace before the deadline.
"""

import math
import time
from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gapfit.payload.model import decode_payload
from gapfit.payload.states import Outcome
from gapfit.pilot import records
from gapfit.pilot.gang import Gang
from gapfit.pilot.layout import find_hosts, lay_out, spread
from gapfit.pilot.records import Answer, Assignment, Finished, Order, Report, Returned, Started
from gapfit.pilot.room import Need, Worker

LOOKAHEAD = 0.3  # seconds of work that a worker holds in advance


class Lane(NamedTuple):
    """Payloads that are alike to the dispatcher. Lanes sort in the order in which they are served."""

    minus_priority: int
    suspect: bool
    minus_width: int  # the cores of all its ranks
    minus_gpus: int
    minus_time: float
    minus_memory: int
    company: int
    ranks: int
    nodes: int

    @property
    def choosy(self) -> bool:
        """Not every free core will do."""
        return bool(self.minus_width < -1 or self.minus_gpus or self.minus_memory or self.nodes)


def _need(assignment: Assignment) -> Need:
    return Need(assignment.cores, assignment.gpus, assignment.memory)


def _is_group(assignment: Assignment) -> bool:
    return assignment.ranks > 1 or assignment.nodes > 0 or not assignment.cores


class Dispatcher:
    def __init__(
        self,
        cores: list[int],
        deadline: float | None,
        hosts: Sequence[str] = (),
        gpus: Sequence[int] = (),
        memory: Sequence[int] = (),
    ) -> None:
        self.orders: defaultdict[int, list[Order]] = defaultdict(list)
        self.events: list[Answer] = []  # gangs share this very list
        self.fault: str | None = None
        nothing = [0] * len(cores)
        sizes = zip(cores, gpus or nothing, memory or nothing, strict=True)
        self._workers = [Worker(rank, *size) for rank, size in enumerate(sizes)]
        self._hosts = hosts or [""] * len(cores)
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
        self._fitting: set[Need] = set()
        self._choices: dict[int, list[list[int]]] = {}  # for each group, the workers that each rank asks for
        self._gangs: dict[int, Gang] = {}
        self._kept_for: Assignment | None = None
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
                    if self._could_run(assignment):
                        self._lane(assignment).append(assignment)
            case records.Define(number):
                self._origins[number] = order
            case records.Recall(ids) | records.Kill(ids):
                self._withdraw(set(ids))
                self._unwanted.update(self._placed.keys() & ids)
                if isinstance(order, records.Recall):  # a group starts as soon as it is placed
                    ids = [number for number in ids if number not in self._gangs]
                for rank, placed in self._by_rank(ids):
                    self.orders[rank].append(type(order)(placed))
            case records.Signal(ids):
                for rank, placed in self._by_rank(ids):
                    self.orders[rank].append(replace(order, ids=placed))
            case records.Feed(number) if number in self._gangs:
                self._gangs[number].feed(order)
            case records.Credit(rank):
                self.orders[rank].append(order)
            case records.Drain() if not self._draining:
                self._draining = True
                self.obey(records.Recall(list(self._placed)))
            case records.Stop() if self._stop is None:
                self._draining, self._stop = True, order
                for worker in self._workers:
                    self.orders[worker.rank].append(order)
            case records.Stop() if self._stop and order.grace < self._stop.grace:
                self._stop = order
                for rank in dict(self._by_rank([n for n, (_, assignment) in self._placed.items() if assignment.grace])):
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
        for note in report.notes:
            if gang := self._gangs.get(note.id):
                gang.note(rank, note)
        events = self._gather(rank, report.events) if self._gangs else report.events
        for event in reversed(events):  # so that what comes back keeps its order
            if isinstance(event, Returned):
                wanted = event.id not in self._unwanted
                assignment = self._unplace(event.id)
                worker.pace = 0.0
                if not wanted:
                    self.events.append(event)
                elif self._could_run(assignment):
                    self._lane(assignment).appendleft(assignment)
        for event in events:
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
            if self._draining or now - lane.minus_time > self._deadline:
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

    def _could_run(self, given: Assignment) -> bool:
        """If it could not even in an empty pilot, it is sent back, or failed if the launcher could not have known."""
        need, error = _need(given), None
        if not _is_group(given):
            if need in self._fitting or any(worker.capacity(need) for worker in self._workers):
                self._fitting.add(need)
                return True
        else:
            asked = decode_payload(given.spec).hosts()
            try:
                self._choices[given.id] = find_hosts(asked, self._hosts)
                if self._lay_out(given, [worker.capacity(need) for worker in self._workers] if given.cores else None):
                    return True
                del self._choices[given.id]
                error = "cannot start: it does not fit the hosts that it names" if any(asked) else None
            except LookupError as unknown:
                error = str(unknown)
        failed = Finished(given.id, given.turn, 0, time.time(), Outcome.FAILED, 0.0, 0.0, 0, 126, error)
        self.events.append(failed if error else Returned(given.id, given.turn))
        return False

    def _lay_out(self, given: Assignment, rooms: list[int] | None) -> list[int] | None:
        """With no rooms, it takes no slots."""
        choices, workers = self._choices.get(given.id, [[]]), self._workers
        if rooms or given.nodes:
            return lay_out(choices, given.nodes, rooms or [given.ranks] * len(workers))
        return spread(choices, [worker.cores for worker in workers], [worker.ranks for worker in workers])

    def _gather(self, rank: int, events: list[Started | Finished | Returned]) -> list[Started | Finished | Returned]:
        """The events, with those of a group's shares made into one at its end."""
        heard = (gang.hear(rank, event) if (gang := self._gangs.get(event.id)) else event for event in events)
        return [event for event in heard if event]

    def _lane(self, given: Assignment) -> deque[Assignment]:
        size = -given.cores * given.ranks, -given.gpus, -given.time, -given.memory
        lane = Lane(-given.priority, given.company > 0, *size, given.company, given.ranks, given.nodes)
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
            if number in self._gangs:
                for rank in self._gangs[number].live:
                    ranks[rank].append(number)
            elif number in self._placed:
                ranks[self._placed[number][0].rank].append(number)
        return iter(ranks.items())

    def _unplace(self, number: int) -> Assignment:
        worker, assignment = self._placed.pop(number)
        if gang := self._gangs.pop(number, None):
            # Only now: a worker does not see the ranks that the site's launcher runs on it.
            for rank in gang.workers:
                self._unload(self._workers[rank], assignment)
        else:
            self._unload(worker, assignment)
        self._suspects.pop(number, None)
        self._graces.pop(number, None)
        self._unwanted.discard(number)
        return assignment

    def _unload(self, worker: Worker, assignment: Assignment) -> None:
        worker.add(_need(assignment), -1)
        self._hungry[worker] = None
        worker.overtakers.pop(assignment.id, None)

    def _place_all(self) -> None:
        """Serve the first lane that can be served, to the end, then the next."""
        blocked = False
        for lane in self._order[:]:
            queue = self._lanes[lane]
            (self._place_groups if _is_group(queue[0]) else self._place_singles)(lane, overtaking=blocked)
            if queue:
                if not (blocked or lane.suspect) and lane.choosy:
                    blocked = True
                    self._keep_for(queue[0])
                if lane.suspect or not self._hungry:
                    return  # a suspect waits for the pilot to empty
            else:
                self._close(lane)

    def _keep_for(self, given: Assignment) -> None:
        if self._kept_for is given or not given.cores:
            return
        self._kept_for, need = given, _need(given)
        # Those that are nearest to having room come first.
        workers = sorted(self._workers, key=lambda worker: (-worker.room(need), worker.load - worker.cores))
        places = {worker.rank: place for place, worker in enumerate(workers)}
        choices = [[places[rank] for rank in ranks] for ranks in self._choices.get(given.id, [[]])]
        rooms = [min(worker.capacity(need), given.ranks) for worker in workers]
        for worker in workers:
            worker.kept, worker.overtakers = [], {}
        for place in lay_out(choices, given.nodes, rooms) or ():
            workers[place].kept.append(need)

    def _place_singles(self, lane: Lane, *, overtaking: bool) -> None:
        queue = self._lanes[lane]
        need = _need(queue[0])
        for ahead in (False, True):
            turns = deque(worker for worker in self._hungry if worker.capacity(need))
            while queue and turns and self._admits(lane):
                worker = turns.popleft()
                if worker.room(need, ahead=ahead, overtaking=overtaking):
                    self._register(worker, assignment := queue.popleft())
                    self._hand(worker, assignment, need, 1, overtaking)
                    turns.append(worker)
                elif worker.load >= worker.cores + int(worker.pace):
                    del self._hungry[worker]

    def _place_groups(self, lane: Lane, *, overtaking: bool) -> None:
        queue = self._lanes[lane]
        need = _need(queue[0])
        while queue and self._admits(lane):
            rooms = [worker.room(need, overtaking=overtaking) for worker in self._workers] if need.cores else None
            if not (layout := self._lay_out(queue[0], rooms)):
                return
            given = queue.popleft()
            del self._choices[given.id]
            self._register(self._workers[layout[0]], given)
            self._gangs[given.id] = Gang(given, layout, self.orders, self.events)
            shared = replace(given, share=records.Share(layout, {rank: self._hosts[rank] for rank in layout}))
            for rank, count in Counter(layout).items():
                self._hand(self._workers[rank], shared, need, count, overtaking)

    def _admits(self, lane: Lane) -> bool:
        if not (lane.suspect or self._suspects):
            return True
        return len(self._placed) < min((lane.company or math.inf, *self._suspects.values()))

    def _register(self, worker: Worker, assignment: Assignment) -> None:
        self._placed[assignment.id] = worker, assignment
        if assignment is self._kept_for:
            self._kept_for = None
        if assignment.company:
            self._suspects[assignment.id] = assignment.company
        if assignment.grace:
            self._graces[assignment.id] = assignment.grace
            self._longest_grace = max(self._longest_grace, assignment.grace)

    def _hand(self, worker: Worker, assignment: Assignment, need: Need, ranks: int, overtaking: bool) -> None:
        worker.add(need, ranks)
        if overtaking and worker.kept:
            worker.overtakers[assignment.id] = [need] * ranks
        orders = self.orders[worker.rank]
        if assignment.origin not in worker.origins:
            worker.origins.add(assignment.origin)
            orders.append(self._origins[assignment.origin])
        if orders and isinstance(last := orders[-1], records.Assign):
            last.assignments.append(assignment)
        else:
            orders.append(records.Assign([assignment]))
