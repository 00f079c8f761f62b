"""Rank 0's view of one process group: keeps its workers in step, and makes one story of their reports. No I/O."""

from collections import defaultdict

from msgspec.structs import replace

from gapfit.payload.states import Outcome
from gapfit.pilot import records
from gapfit.pilot.pmi import DESERTED
from gapfit.pilot.records import Answer, Assignment, End, Fence, Finished, Note, Order, Returned, Started
from gapfit.pilot.sandbox import complaint

# If shares end in different ways, the first of these is the group's: a rank may fail because another was cut short.
_PRECEDENCE = (Outcome.KILLED, Outcome.EXPIRED, Outcome.CUT, Outcome.CROWDED, Outcome.SAVED)


class Gang:
    def __init__(
        self, given: Assignment, workers: list[int], orders: defaultdict[int, list[Order]], events: list[Answer]
    ) -> None:
        self.live = set(workers)
        self._given, self.workers, self._orders, self._events = given, workers, orders, events
        self._size = len(self.live)
        self._started: Started | None = None
        self._announced = False  # with its pids
        self._pids: dict[int, list[int]] = {}
        self._early: list[records.Output] = []  # written before every rank ran
        self._fences: dict[int, Fence] = {}
        self._unfed: set[int] | None = None
        self._wanted = False
        self._cause: End | None = None
        self._roll: set[bool] = set()
        self._missing: list[list[str]] = []
        self._results: dict[int, Finished] = {}

    def feed(self, order: records.Feed) -> None:
        self._unfed, self._wanted = set(self.live), False
        self._tell_all(order)

    def note(self, worker: int, note: Note) -> None:
        match note:
            case records.Output():
                (self._events if self._announced else self._early).append(note)
            case Fence():
                self._fences[worker] = note
                self._check_fence()
            case End():
                self._end(note)
            case records.Launched(_, pids):
                self._pids[worker] = pids
                self._announce()
            case records.Roll(number, joined):
                self._roll.add(joined)
                if len(self._roll) == 2:
                    self._end(End(number, Outcome.FAILED, DESERTED, 1))
            case records.Missing(_, names):
                self._missing.append(names)
            case records.Fed(_, wanted):
                self._wanted |= wanted
                self._fed(worker)

    def hear(self, worker: int, event: Started | Finished | Returned) -> Finished | Returned | None:
        """Returns the group's end, once every share has had its own."""
        if worker == self.workers[0] and not isinstance(event, Returned):
            began = event.time if isinstance(event, Started) else event.started
            first, self._started = not self._started, Started(event.id, event.turn, worker, began, event.resumable)
            self._announce()
            if first and isinstance(event, Started) and not self._announced:
                self._events.append(self._started)
        if isinstance(event, Started):
            return None
        self.live.remove(worker)
        self._fences.pop(worker, None)
        self._fed(worker)
        if isinstance(event, Returned):
            self._end(End(event.id, Outcome.CUT, "cut short: one of its nodes could not start it", None))
        else:
            self._results[worker] = event
        self._check_fence()
        if self.live:
            return None
        self._events += self._early
        return self._result() if self._results else event

    def _announce(self) -> None:
        if self._started and len(self._pids) == self._size and not self._announced:
            self._announced = True
            pids = {worker: iter(pids) for worker, pids in self._pids.items() if pids}
            ordered = [next(pids[worker]) for worker in self.workers] if pids else []
            resumable = self._given.grace > 0
            self._events += [
                replace(self._started, resumable=resumable, workers=self.workers, pids=ordered),
                *self._early,
            ]
            self._early = []

    def _tell_all(self, order: Order) -> None:
        for worker in self.live:
            self._orders[worker].append(order)

    def _end(self, cause: End) -> None:
        if not self._cause:
            self._cause = cause
            self._tell_all(cause)

    def _fed(self, worker: int) -> None:
        if self._unfed:
            self._unfed.discard(worker)
            if not self._unfed and self._wanted:
                self._events.append(records.Fed(self._given.id))

    def _check_fence(self) -> None:
        fences = self._fences.values()
        if not all(fence.last for fence in fences) and (len(self.live) < self._size or any(f.last for f in fences)):
            # One that is saving may end early, and the others have their grace.
            if all(result.outcome != Outcome.SAVED for result in self._results.values()):
                self._end(End(self._given.id, Outcome.FAILED, DESERTED, 1))
        elif fences and len(fences) == len(self.live):
            self._tell_all(Fence(self._given.id, {key: value for one in fences for key, value in one.pairs.items()}))
            self._fences = {}

    def _result(self) -> Finished:
        results, cause = list(self._results.values()), self._cause
        odd = (result for outcome in _PRECEDENCE for result in results if result.outcome == outcome)
        telling = next(odd, None) or next((result for result in results if result.error), results[0])
        outcome, error = telling.outcome, telling.error
        if cause and outcome not in _PRECEDENCE:
            outcome, error = cause.outcome, cause.reason
        elif outcome == Outcome.SUCCEEDED and len(self._missing) == self._size:
            error = complaint([name for name in self._missing[0] if all(name in other for other in self._missing)])
            outcome = Outcome.FAILED if error else outcome
        codes = [code for one in (cause, *results) if one and (code := one.exit_code) is not None]
        exits = {worker: iter(result.exits) for worker, result in self._results.items()}
        return replace(
            telling,
            rank=self.workers[0],
            started=min(result.started for result in results),
            outcome=outcome,
            error=error,
            wall=max(result.wall for result in results),
            cpu=sum(result.cpu for result in results),
            peak=max(result.peak for result in results),
            exit_code=next(filter(None, codes), 0) if codes else None,
            resumable=any(result.resumable for result in results),
            exits=[next(exits[worker], None) if worker in exits else None for worker in self.workers],
        )
