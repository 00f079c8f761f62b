"""The process manager: fills one worker's slots from a short queue, and sees each attempt to its end."""

import contextlib
import importlib
import math
import os
import signal
import time
from collections import deque
from functools import partial
from typing import NamedTuple

import msgspec

from gapfit.payload.model import Origin, Payload, Streams, decode_payload
from gapfit.payload.states import Outcome
from gapfit.pilot import inputs, records, sandbox
from gapfit.pilot.attempt import Attempt, describe_exit
from gapfit.pilot.memory import MemoryWatch
from gapfit.pilot.node import Berth, Node
from gapfit.pilot.records import Assignment, Finished, Report, Returned
from gapfit.pilot.setup_runs import Setups
from gapfit.pilot.trees import Tree
lazy from gapfit.pilot.crew import Crew
lazy from gapfit.pilot.site_crew import SiteCrew

PATIENCE = 0.8  # how long a payload may wait here for a slot before it goes back to rank 0
# A scheduler that ends a job signals all its processes, in no set order. If a payload's death could be that, its
# result is held until this process would have had the signal too, so that it is not recorded as a failure.
# Any end of a checkpoint payload could be that, since it may save and exit with 0.
HOLD = 1.0
_JUST = 10.0  # seconds: a large process takes long to die
_SUSPECT_EXITS = (128 + signal.SIGTERM, 128 + signal.SIGKILL)
_EXPIRED = Outcome.EXPIRED, "cut short: its pilot's time ran out"
_STOPPED = Outcome.CUT, "cut short: its pilot was stopped"
_ORPHANED = Outcome.CUT, "cut short: its pilot no longer heard from the launcher"


def _kind(given: Assignment, payload: Payload) -> type[Attempt]:
    """What only groups need is not loaded before one comes."""
    if payload.launcher:
        return SiteCrew
    if given.share or payload.parts or payload.coprocesses or payload.stdin or payload.streams != Streams.MERGED:
        return Crew
    return Attempt


class _Tidying(NamedTuple):
    node: Node
    result: Finished

    def reaped(self, tree: Tree) -> None:
        self.node.tell(self.result)


class ProcessManager:
    def __init__(self, folder: str) -> None:
        self.stopping = False
        self.node = Node(folder)
        self._origins: dict[int, Origin] = {}
        self._queue: deque[tuple[float, Assignment]] = deque()
        self._attempts: dict[int, Attempt] = {}
        self._setups = Setups(self.node)
        self._memory = MemoryWatch(self.node.forest)
        self._held: deque[tuple[float, Finished]] = deque()
        self._last_end = -math.inf

    @property
    def done(self) -> bool:
        return self.stopping and not (self.node.owners or self._attempts)

    @property
    def has_news(self) -> bool:
        return bool(self.node.events or self.node.notes or self.node.fault)

    @property
    def urgent(self) -> bool:
        """A slot stands empty, or a group waits."""
        return bool(self.node.notes or (self.node.free and not self._queue))

    def report(self) -> Report:
        node = self.node
        report = Report(list(node.events.values()), node.fault, self.done, node.notes)
        node.events, node.notes, node.fault = {}, [], None
        return report

    def obey(self, order: records.Order) -> None:
        match order:
            case records.Assign(assignments):
                expiry = time.monotonic() + PATIENCE
                self._queue.extend((expiry, assignment) for assignment in assignments)
            case records.Define(number, raw):
                origin = self._origins[number] = msgspec.msgpack.decode(raw, type=Origin)
                origin.env[b"GAPFIT_SUBMIT_DIR"] = origin.folder.encode()
            case records.Seat():
                self.node.sit(order)
                if order.direct:  # it runs little but groups, and the first should not wait for this
                    importlib.import_module("gapfit.pilot.crew")
            case records.Recall(ids):
                self._give_back(set(ids))
            case records.Kill(ids):
                self._give_back(set(ids))
                for attempt in self._find(ids):
                    attempt.end(Outcome.KILLED, "killed on request")
            case records.Signal(ids, number, harmless):
                for attempt in self._find(ids):
                    attempt.signal(number, harmless=harmless)
            case records.Save(ids, expired):
                self._give_back(set(ids))
                for attempt in self._find(ids):
                    attempt.cut(*(_EXPIRED if expired else _ORPHANED))
            case records.Stop(expired, grace):
                self._stop(*(_EXPIRED if expired else _STOPPED), grace)
            case records.Credit(_, size):
                self.node.credit += size
            case records.Fence(number) | records.End(number) | records.Feed(number):
                if isinstance(order, records.End):
                    self._give_back({number})
                for attempt in self._find([number]):
                    attempt.hear(order)

    def abandon(self) -> None:
        """Nobody will hear any more results. Kill all but checkpoint payloads, which get a last chance to save."""
        self._stop(*_STOPPED, sandbox.LAST_CHANCE)
        for tree, owner in self.node.owners.items():
            if isinstance(owner, Attempt) and owner.resumable and tree in owner.trees:
                sandbox.mark_saving(owner.sandbox, True)
            else:
                self.node.endings.graces[tree] = 0.0

    def step(self) -> float:
        """Reap, start and time out. Returns when, on the monotonic clock, to call again if no child ends."""
        node, now = self.node, time.monotonic()
        if node.limits or node.endings.graces:
            self._enforce_times(now)
        for tree in node.forest.reap(spare=self._spares):
            owner = node.owners.pop(tree)
            if tree.status and isinstance(owner, Attempt) and not owner.verdict:
                self._memory.explain(owner, tree, company=self._had_company(owner, now))
            node.endings.forget(tree)
            owner.reaped(tree)
        queue, due = self._queue, math.inf
        while queue and not self.stopping and (berths := node.take(queue[0][1])):
            self._start(queue.popleft()[1], berths)
        if queue and (self.stopping or (due := queue[0][0]) <= now):
            self._give_back({assignment.id for _, assignment in queue})
        while self._held and self._held[0][0] <= now:
            node.tell(self._held.popleft()[1])
        if self._held:
            due = min(due, self._held[0][0])
        if self._attempts and not self.stopping:
            if self._memory.due <= now:
                self._memory.look(self._attempts.values(), now)
            due = min(due, self._memory.due)
        return min((due, *node.limits.values(), *node.endings.graces.values()))

    def _find(self, ids: list[int]) -> list[Attempt]:
        return [self._attempts[number] for number in self._attempts.keys() & ids]

    def _had_company(self, attempt: Attempt, now: float) -> bool:
        """A neighbour that has just ended counts, since one shortage often kills several."""
        if self.node.seat.shared and attempt.assignment.company != 1:
            return True
        return len(self._attempts) > 1 or self._last_end > max(attempt.clock, now - _JUST)

    def _give_back(self, ids: set[int]) -> None:
        for _, assignment in self._queue:
            if assignment.id in ids:
                self.node.tell(Returned(assignment.id, assignment.turn))
        self._queue = deque(entry for entry in self._queue if entry[1].id not in ids)

    def _spares(self, tree: Tree) -> bool:
        """A scheduler's SIGTERM may kill a checkpoint payload's shell before it reaches us, while the child saves."""
        owner, graces = self.node.owners[tree], self.node.endings.graces
        if isinstance(owner, Attempt) and owner.resumable and describe_exit(tree.status or 0)[0] in _SUSPECT_EXITS:
            graces.setdefault(tree, time.monotonic() + HOLD)
        return tree in graces

    def _stop(self, outcome: Outcome, reason: str, grace: float) -> None:
        self.stopping = True
        while self._held:
            self.node.tell(msgspec.structs.replace(self._held.popleft()[1], outcome=outcome, error=reason))
        for attempt in list(self._attempts.values()):
            attempt.cut(outcome, reason, grace)
        for tree, owner in self.node.owners.items():
            if isinstance(owner, _Tidying):
                self.node.endings.graces.setdefault(tree, time.monotonic() + HOLD)
        self._setups.stop()

    def _start(self, given: Assignment, berths: list[Berth]) -> None:
        payload = decode_payload(given.spec)
        attempt = _kind(given, payload)(self.node, given, payload, self._origins[given.origin], berths, self._finish)
        try:
            found = attempt.prepare()
        except OSError as error:
            if not self.node.seat.direct:
                self.node.release(given, berths)
                self.node.tell(Returned(given.id, given.turn))
                self.node.fault = f"cannot make the sandbox {attempt.sandbox}: {error.strerror}"
                return
            self._attempts[given.id] = attempt
            attempt.not_started(error)
            return
        self._attempts[given.id] = attempt
        if not found:
            attempt.end(Outcome.CUT, "its sandbox is gone, so it starts afresh")
        elif payload.setup is None:
            attempt.advance()
        else:
            self._setups.run_for(attempt, payload.setup)
        if not (attempt.commanding or attempt.over):
            attempt.announce()

    def _finish(self, attempt: Attempt) -> None:
        node, result = self.node, attempt.result()
        del self._attempts[result.id]
        self._last_end = time.monotonic()
        node.limits.pop(attempt, None)
        node.release(attempt.assignment, attempt.berths)
        if attempt.resumable and attempt.commanding and self.stopping:
            sandbox.mark_saving(attempt.sandbox, False)
        if (result.exit_code in _SUSPECT_EXITS or attempt.resumable) and not (attempt.verdict or node.seat.direct):
            self._held.append((time.monotonic() + HOLD, result))
        elif attempt.copies and result.outcome != Outcome.FAILED and not attempt.resumable:
            self._tidy(attempt, result)
        else:
            node.tell(result)

    def _tidy(self, attempt: Attempt, result: Finished) -> None:
        """Its result waits for this, or the cache could give up the sources that its copies are compared with."""
        node, payload, results = self.node, attempt.payload, inputs.outputs(attempt.payload, attempt.sandbox)
        remove = partial(inputs.remove, payload, attempt.sandbox, results)
        if inputs.are_light(payload) and len(results) <= inputs.FEW and not any(map(os.path.isdir, results)):
            remove()
        else:
            with contextlib.suppress(OSError):  # then they stay
                tree = node.aside(_Tidying(node, result), remove, set())
                if self.stopping:
                    node.endings.graces[tree] = time.monotonic() + HOLD
                return
        node.tell(result)

    def _enforce_times(self, now: float) -> None:
        node = self.node
        for owner in [owner for owner, due in node.limits.items() if due <= now]:
            if node.limits.pop(owner, None) is not None:  # an earlier one may have ended its attempt
                owner.out_of_time()
        for tree in node.endings.enforce(now):
            if isinstance(saver := node.owners[tree], Attempt):
                saver.out_of_grace()
