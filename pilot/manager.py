"""The process manager: fills one worker's slots from a short queue, and sees each attempt to its end."""

import contextlib
import errno
import math
import os
import signal
import time
from collections import deque
from typing import NamedTuple

import msgspec

from gapfit.payload.files import LOGS
from gapfit.payload.model import Origin
from gapfit.payload.states import Outcome
from gapfit.payload.units import format_duration
from gapfit.pilot import records, sandbox, setups
from gapfit.pilot.attempt import Attempt, describe_exit
from gapfit.pilot.endings import Endings
from gapfit.pilot.records import Assignment, Finished, Report, Returned, Started
from gapfit.pilot.spawn import Env, make_folder, spawn
from gapfit.pilot.trees import Forest, Tree

PATIENCE = 0.8  # how long a payload may wait here for a slot before it goes back to rank 0
# A scheduler that ends a job signals all its processes, in no set order. If a payload's death could be that, its
# result is held until this process would have had the signal too, so that it is not recorded as a failure.
# Any end of a checkpoint payload could be that, since it may save and exit with 0.
HOLD = 1.0
_SUSPECT_EXITS = (128 + signal.SIGTERM, 128 + signal.SIGKILL)
_NODE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EAGAIN, errno.ENOMEM)
_DEVICES = (b"CUDA_VISIBLE_DEVICES", b"ROCR_VISIBLE_DEVICES", b"ZE_AFFINITY_MASK")
_EXPIRED = Outcome.EXPIRED, "cut short: its pilot's time ran out"
_STOPPED = Outcome.CUT, "cut short: its pilot was stopped"
_ORPHANED = Outcome.CUT, "cut short: its pilot no longer heard from the launcher"

SetupKey = tuple[int, str]


class Setup(NamedTuple):
    key: SetupKey
    folder: str
    waiting: list[Attempt]


class ProcessManager:
    def __init__(self, folder: str) -> None:
        self.stopping = False
        self._folder = folder
        self._forest = Forest()
        self._seat = records.Seat(0, [])
        self._cpus: set[int] = set()
        self._free: list[int] = []
        self._origins: dict[int, Origin] = {}
        self._queue: deque[tuple[float, Assignment]] = deque()
        self._attempts: dict[int, Attempt] = {}
        self._owners: dict[Tree, Attempt | Setup] = {}
        self._exports: dict[SetupKey, Env] = {}
        self._setups: dict[SetupKey, Setup] = {}
        self._setups_run = 0
        self._limits: dict[Tree, float] = {}  # when each is out of time
        self._endings = Endings(self._forest)
        self._held: deque[tuple[float, Finished]] = deque()
        self._events: dict[tuple[int, int], Started | Finished | Returned] = {}
        self._fault: str | None = None

    @property
    def done(self) -> bool:
        return self.stopping and not self._owners

    @property
    def has_news(self) -> bool:
        return bool(self._events or self._fault)

    @property
    def starving(self) -> bool:
        return bool(self._free) and not self._queue

    def report(self) -> Report:
        report = Report(list(self._events.values()), self._fault, self.done)
        self._events, self._fault = {}, None
        return report

    def obey(self, order: records.Order) -> None:
        match order:
            case records.Assign(assignments):
                expiry = time.monotonic() + PATIENCE
                self._queue.extend((expiry, assignment) for assignment in assignments)
            case records.Define(number, raw):
                origin = self._origins[number] = msgspec.msgpack.decode(raw, type=Origin)
                origin.env[b"GAPFIT_SUBMIT_DIR"] = origin.folder.encode()
                origin.env.update({name: os.environb[name] for name in _DEVICES if name in os.environb})
            case records.Seat(slots=slots):
                self._seat, self._free = order, list(range(len(slots)))
                self._cpus = {cpu for slot in slots for cpu in slot}
            case records.Recall(ids):
                self._give_back(set(ids))
            case records.Kill(ids):
                self._give_back(set(ids))
                for number in self._attempts.keys() & ids:
                    self._end(self._attempts[number], Outcome.KILLED, "killed on request")
            case records.Signal(ids, number):
                for attempt in map(self._attempts.get, ids):
                    if attempt and attempt.tree and attempt.commanding:
                        if (checkpoint := attempt.payload.checkpoint) and checkpoint.signal == number:
                            self._cut(attempt, Outcome.CUT, "cut short: it was sent its checkpoint's signal")
                        else:
                            self._forest.signal(attempt.tree, number)
            case records.Save(ids, expired):
                self._give_back(set(ids))
                for number in self._attempts.keys() & ids:
                    self._cut(self._attempts[number], *(_EXPIRED if expired else _ORPHANED))
            case records.Stop(expired, grace):
                self._stop(*(_EXPIRED if expired else _STOPPED), grace)

    def abandon(self) -> None:
        """Nobody will hear any more results. Kill all but checkpoint payloads, which get a last chance to save."""
        self._stop(*_STOPPED, sandbox.LAST_CHANCE)
        for tree, owner in self._owners.items():
            if isinstance(owner, Attempt) and owner.resumable and owner.commanding:
                sandbox.mark_saving(owner.sandbox, True)
            else:
                self._endings.graces[tree] = 0.0

    def step(self) -> float:
        """Reap, start and time out. Returns when, on the monotonic clock, to call again if no child ends."""
        now = time.monotonic()
        if self._limits or self._endings.graces:
            self._enforce_times(now)
        for tree in self._forest.reap(spare=self._spares):
            self._limits.pop(tree, None)
            self._endings.forget(tree)
            owner = self._owners.pop(tree)
            if isinstance(owner, Attempt):
                self._step_ended(owner, tree)
            else:
                self._setup_ended(owner, tree)
        queue, due = self._queue, math.inf
        while queue and queue[0][1].cores <= len(self._free) and not self.stopping:
            self._start(queue.popleft()[1])
        if queue and (self.stopping or (due := queue[0][0]) <= now):
            self._give_back({assignment.id for _, assignment in queue})
        while self._held and self._held[0][0] <= now:
            self._tell(self._held.popleft()[1])
        if self._held:
            due = min(due, self._held[0][0])
        return min((due, *self._limits.values(), *self._endings.graces.values()))

    def _tell(self, event: Started | Finished | Returned) -> None:
        self._events[event.id, event.turn] = event

    def _give_back(self, ids: set[int]) -> None:
        for _, assignment in self._queue:
            if assignment.id in ids:
                self._tell(Returned(assignment.id, assignment.turn))
        self._queue = deque(entry for entry in self._queue if entry[1].id not in ids)

    def _spares(self, tree: Tree) -> bool:
        """A scheduler's SIGTERM may kill a checkpoint payload's shell before it reaches us, while the child saves."""
        owner = self._owners[tree]
        if isinstance(owner, Attempt) and owner.resumable and describe_exit(tree.status or 0)[0] in _SUSPECT_EXITS:
            self._endings.graces.setdefault(tree, time.monotonic() + HOLD)
        return tree in self._endings.graces

    def _stop(self, outcome: Outcome, reason: str, grace: float) -> None:
        self.stopping = True
        while self._held:
            self._tell(msgspec.structs.replace(self._held.popleft()[1], outcome=outcome, error=reason))
        for attempt in list(self._attempts.values()):
            self._cut(attempt, outcome, reason, grace)
        for tree in [tree for tree, owner in self._owners.items() if isinstance(owner, Setup)]:
            self._endings.terminate(tree)

    def _start(self, assignment: Assignment) -> None:
        slots = self._free[: assignment.cores]
        attempt = Attempt(assignment, self._origins[assignment.origin], self._folder, slots)
        try:
            found = attempt.prepare()
        except OSError as error:
            self._tell(Returned(assignment.id, assignment.turn))
            self._fault = f"cannot make the sandbox {attempt.sandbox}: {error.strerror}"
            return
        del self._free[: assignment.cores]
        self._attempts[assignment.id] = attempt
        self._announce(attempt)
        if not found:
            self._end(attempt, Outcome.CUT, "its sandbox is gone, so it starts afresh")
        elif attempt.payload.setup is None:
            self._advance(attempt)
        elif (key := (assignment.origin, attempt.payload.setup)) in self._exports:
            attempt.base = self._exports[key]
            self._advance(attempt)
        elif key in self._setups:
            self._setups[key].waiting.append(attempt)
        else:
            self._run_setup(key, attempt)

    def _announce(self, attempt: Attempt) -> None:
        given = attempt.assignment
        self._tell(Started(given.id, given.turn, self._seat.rank, attempt.started, attempt.resumable))

    def _advance(self, attempt: Attempt) -> None:
        cpus = {cpu for slot in attempt.slots for cpu in self._seat.slots[slot]}
        try:
            argv, cwd, ours = attempt.next_step()
            pid = spawn(argv, attempt.environment(cwd), cwd, attempt.sandbox, cpus, self._cpus, ours=ours)
        except OSError as error:
            self._not_started(attempt, error)
            return
        tree = attempt.tree = self._forest.add(pid, b"GAPFIT_SANDBOX=" + attempt.sandbox.encode())
        self._owners[tree] = attempt
        if attempt.payload.timeout and attempt.commanding:
            self._limits[tree] = attempt.clock + attempt.payload.timeout - attempt.assignment.spent
        if attempt.payload.checkpoint and attempt.commanding:
            attempt.resumable = True
            self._announce(attempt)

    def _not_started(self, attempt: Attempt, error: OSError) -> None:
        reason = f"cannot start: {error.filename}: {error.strerror}"
        if error.errno in _NODE_FAULTS:
            self._fault, attempt.verdict = reason, (Outcome.CUT, reason)
        self._finish(attempt, 127 if error.errno == errno.ENOENT else 126, reason)

    def _step_ended(self, attempt: Attempt, tree: Tree) -> None:
        code, error = describe_exit(tree.status or 0)
        if attempt.commanding:
            self._finish(attempt, code, error or attempt.missing_output())
        elif error or attempt.verdict:
            self._finish(attempt, code, attempt.chores[0].failure)
        else:
            del attempt.chores[0]
            self._advance(attempt)

    def _finish(self, attempt: Attempt, exit_code: int | None, error: str | None) -> None:
        del self._attempts[attempt.assignment.id]
        self._free += attempt.slots
        result = attempt.result(self._seat.rank, exit_code, error)
        if attempt.resumable and attempt.commanding and self.stopping:
            sandbox.mark_saving(attempt.sandbox, False)
        if (exit_code in _SUSPECT_EXITS or attempt.resumable) and not attempt.verdict:
            self._held.append((time.monotonic() + HOLD, result))
        else:
            self._tell(result)

    def _cut(self, attempt: Attempt, outcome: Outcome, reason: str, longest: float = math.inf) -> None:
        """End it through its checkpoint, if it has one."""
        if attempt.payload.checkpoint and attempt.tree and attempt.commanding:
            self._limits.pop(attempt.tree, None)
            self._endings.checkpoint(attempt, outcome, reason, longest)
        else:
            self._end(attempt, outcome, reason)

    def _end(self, attempt: Attempt, outcome: Outcome, reason: str) -> None:
        attempt.verdict = attempt.verdict or (outcome, reason)
        if attempt.tree:
            self._endings.terminate(attempt.tree)
            return
        for setup in self._setups.values():
            if attempt in setup.waiting:
                setup.waiting.remove(attempt)
        self._finish(attempt, None, None)

    def _enforce_times(self, now: float) -> None:
        for tree in [tree for tree, due in self._limits.items() if due <= now]:
            del self._limits[tree]
            owner = self._owners[tree]
            if isinstance(owner, Attempt):
                self._end(owner, Outcome.FAILED, f"timeout: killed after {format_duration(owner.payload.timeout or 0)}")
            else:
                self._endings.terminate(tree)
        self._endings.enforce(now)

    def _run_setup(self, key: SetupKey, attempt: Attempt) -> None:
        self._setups_run += 1
        folder = f"{self._folder}/setups/{self._seat.rank}.{self._setups_run}"
        origin, cpus = attempt.origin, self._cpus
        try:
            make_folder(folder)
            env = origin.env | {b"GAPFIT_SANDBOX": folder.encode()}
            pid = spawn(setups.setup_command(key[1], folder), env, origin.folder, folder, cpus, cpus, ours=True)
        except OSError as error:
            self._not_started(attempt, error)
            return
        tree = self._forest.add(pid, b"GAPFIT_SANDBOX=" + folder.encode())
        self._owners[tree] = self._setups[key] = Setup(key, folder, [attempt])
        self._limits[tree] = time.monotonic() + setups.TIME_LIMIT

    def _setup_ended(self, setup: Setup, tree: Tree) -> None:
        del self._setups[setup.key]
        code, error = describe_exit(tree.status or 0)
        try:
            self._exports[setup.key] = setups.read_exports(setup.folder)
        except OSError:
            import shutil

            for attempt in setup.waiting:
                for log in LOGS:
                    with contextlib.suppress(OSError):
                        shutil.copyfile(f"{setup.folder}/{log}", f"{attempt.sandbox}/{log}")
                self._finish(attempt, code or None, f"its setup failed: {error or 'it left the shell early'}")
            return
        for attempt in setup.waiting:
            attempt.base = self._exports[setup.key]
            self._advance(attempt)
