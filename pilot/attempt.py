"""One attempt on a worker: its sandbox, its inputs, the process of each of its ranks here, and its verdict."""

import errno
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial

from gapfit.payload.files import matches
from gapfit.payload.model import Origin, Part, Payload, sandbox_path
from gapfit.payload.states import Outcome
from gapfit.payload.units import format_duration
from gapfit.pilot import inputs, sandbox
from gapfit.pilot.node import FAULTS, Berth, Node
from gapfit.pilot.records import Assignment, End, Feed, Fence, Finished, Started
from gapfit.pilot.spawn import Step, log_files
from gapfit.pilot.trees import Tree, offer

_BASH = ["bash", "--norc", "-o", "pipefail"]  # without --norc, bash reads ~/.bashrc if it was started below sshd
_LONGEST_ARGUMENT = 32_000  # characters that always fit Linux's 128 KiB
WHOLE = Part()


def describe_exit(status: int) -> tuple[int, str | None]:
    """The exit code as a shell gives it, and what went wrong, if anything."""
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return code, f"exit status {code}" if code else None
    return 128 - code, f"ended by signal {-code} ({signal.strsignal(-code)})"


class Attempt:
    """By itself it runs a group of one, whose streams are the sandbox's. `Crew` adds what other groups need."""

    def __init__(
        self,
        node: Node,
        assignment: Assignment,
        payload: Payload,
        origin: Origin,
        berths: list[Berth],
        on_end: Callable[[Attempt], None],
    ) -> None:
        self.node = node
        self.assignment = assignment
        self.payload = payload
        self.origin = origin
        self.berths = berths
        self._on_end = on_end
        self._own = sandbox_path(node.folder, assignment.id, assignment.attempt)
        self.sandbox = assignment.resume_in or self._own
        self.base = origin.env  # replaced by the exports of its setup
        self.started = time.time()
        self.clock = time.monotonic()
        self.chore: Callable[[], object] | None = None  # what may be slow, and must come before its command
        self.copies = False  # its inputs are for this worker to copy
        self.helpers: set[Tree] = set()  # a chore, or coprocesses
        self.trees: dict[Tree, int] = {}  # with their ranks
        self.commanding = False  # its ranks have started
        self.resumable = False  # it has a checkpoint, and its command has run in this sandbox
        self.saving = False  # it has taken its checkpoint's signal, and its grace is not over
        self.over = False
        self.verdict: tuple[Outcome, str] | None = None  # set when we end it
        self.error: str | None = None  # the first failure of its own
        self.exit_code: int | None = None
        self.cpu, self.peak = 0.0, 0

    def prepare(self) -> bool:
        """Returns False if the sandbox to resume in is gone."""
        if not sandbox.prepare(self._own, self.assignment.resume_in):
            return False
        if self.assignment.resume_in:
            self.resumable = True
            if wait := sandbox.busy_for(self.sandbox):
                self.chore = partial(time.sleep, wait)
        elif self.payload.inputs:
            self.copies = True
        return True

    def announce(self, pids: Sequence[int] = ()) -> None:
        given, worker = self.assignment, self.node.seat.rank
        self.node.tell(
            Started(given.id, given.turn, worker, self.started, self.resumable, [worker] * len(pids), list(pids))
        )

    def advance(self) -> None:
        """Start its chore, else its ranks."""
        try:
            if self.copies and not inputs.are_light(self.payload):
                self.chore = self._copy_aside
            if self.chore:
                self.helpers.add(self.node.aside(self, self.chore, self.node.cpus_of(self.berths[0])))
            elif self.copies and (failure := inputs.copy(self.payload, self.sandbox)):
                self.fail(1, failure)
            else:
                self._command()
        except OSError as error:
            self.not_started(error)

    def not_started(self, error: OSError) -> None:
        reason = f"cannot start: {error.filename or 'its processes'}: {error.strerror}"
        if error.errno in FAULTS and not self.node.seat.direct:
            self.node.fault, self.verdict = reason, (Outcome.CUT, reason)
        self.fail(127 if error.errno == errno.ENOENT else 126, reason)

    def step(self, part: Part, rank: int, berth: Berth, wrapper: list[str]) -> Step:
        payload, given = self.payload, self.assignment
        home = self.sandbox if payload.inputs or payload.outputs else self.origin.folder
        cwd = part.cwd or payload.cwd or home or self.sandbox
        env = self.base.copy()
        if given.cores:
            env.setdefault(b"OMP_NUM_THREADS", b"%d" % given.cores)
        if self.node.seat.variables or payload.env or part.env:
            for name, value in (self.node.devices_of(berth) | payload.env | part.env).items():
                env[os.fsencode(name)] = os.fsencode(value)
        env[b"PWD"] = cwd.encode()
        env[b"GAPFIT_ID"] = b"%d" % given.id
        env[b"GAPFIT_ATTEMPT"] = b"%d" % given.attempt
        env[b"GAPFIT_SANDBOX"] = self.sandbox.encode()
        env[b"GAPFIT_RANK"] = b"%d" % rank
        env[b"GAPFIT_SIZE"] = b"%d" % payload.ranks
        command = part.command or payload.command
        if isinstance(command, list):
            return Step(wrapper + command, cwd, env, ours=False)
        arguments = ["-c", "--", command]
        if len(command) > _LONGEST_ARGUMENT:
            arguments = [f"{self.sandbox}/.gapfit-command.{rank}"]
            os.makedirs(self.sandbox, exist_ok=True)
            with open(arguments[0], "w", encoding="utf-8") as file:
                file.write(command)
        return Step(wrapper + _BASH + arguments, cwd, env, ours=not wrapper)

    def reaped(self, tree: Tree) -> None:
        code, error = describe_exit(tree.status or 0)
        if tree in self.trees:
            self.cpu, self.peak = self.cpu + tree.cpu, max(self.peak, tree.peak)
            self._rank_ended(self.trees.pop(tree), code, error)
            return
        self.helpers.remove(tree)
        if self.commanding or self.verdict or self.error:
            self._settle()
        elif error:
            self.fail(code, sandbox.last_words(self.sandbox) or f"cannot make its sandbox ready: {error}")
        else:
            try:
                self._command()
            except OSError as fault:
                self.not_started(fault)

    def fail(self, exit_code: int | None, error: str) -> None:
        """Its own failure. Whatever else of it runs is ended, unless that is already under way."""
        ending = self.verdict or self.error
        if not self.error:
            self.exit_code, self.error = exit_code, error
        self._settle() if ending and self.commanding else self._wind_up()

    def end(self, outcome: Outcome, reason: str) -> None:
        self.verdict = self.verdict or (outcome, reason)
        self.saving = False
        self._wind_up()

    def out_of_time(self) -> None:
        self.end(Outcome.FAILED, f"timeout: killed after {format_duration(self.payload.timeout or 0)}")

    def cut(self, outcome: Outcome, reason: str, longest: float = math.inf) -> None:
        """End it through its checkpoint, if it has one. The outcome is for if it does not save."""
        checkpoint, endings = self.payload.checkpoint, self.node.endings
        if not (checkpoint and self.commanding) or (self.error and not self.verdict):
            self.end(outcome, reason)
            return
        self.node.limits.pop(self, None)
        due = time.monotonic() + min(checkpoint.grace, longest)
        if self.verdict:
            for tree in self.trees:
                endings.shorten(tree, due)
            return
        heard = self._ask(checkpoint.signal, due)
        self.saving = any(heard) or not heard
        self.verdict = outcome, reason + ", and it does not handle its checkpoint's signal" * (not self.saving)
        self._settle()

    def out_of_grace(self) -> None:
        if self.saving and self.verdict:
            outcome, reason = self.verdict
            self.saving, self.verdict = False, (outcome, f"{reason}, and it was killed when its grace was over")

    def signal(self, number: int, *, harmless: bool) -> None:
        if self.commanding and (checkpoint := self.payload.checkpoint) and checkpoint.signal == number:
            self.cut(Outcome.CUT, "cut short: it was sent its checkpoint's signal")
        elif harmless:
            self.node.forest.find_strays()
            for pids in self.families():
                offer(pids, number)
        else:
            self.deliver(number)

    def deliver(self, number: int) -> None:
        """To every process of its ranks here."""
        for tree in self.trees:
            self.node.forest.signal(tree, number)

    def families(self) -> list[list[int]]:
        """The processes of each of its ranks here."""
        return [self.node.forest.members(tree) for tree in self.trees]

    def hear(self, order: Fence | End | Feed) -> None:
        """Only a crew is sent these."""

    def result(self) -> Finished:
        outcome, error = self.verdict or (Outcome.FAILED if self.error else Outcome.SUCCEEDED, self.error)
        outcome = Outcome.SAVED if self.saving else outcome
        given, usage = self.assignment, (time.monotonic() - self.clock, self.cpu, self.peak)
        who = given.id, given.turn, self.node.seat.rank
        return Finished(*who, self.started, outcome, *usage, self.exit_code, error, self.resumable)

    def _copy_aside(self) -> str | None:
        if failure := inputs.copy(self.payload, self.sandbox):
            sandbox.append(self.sandbox, 2, f"{sandbox.SIGNATURE}{failure}\n".encode())
        return failure

    def _ask(self, number: int, due: float) -> list[bool]:
        """Whether each rank handles its checkpoint's signal."""
        return [self.node.endings.checkpoint(tree, number, due) for tree in self.trees]

    def _command(self) -> None:
        berth, self.clock = self.berths[0], time.monotonic()
        step = self.step(WHOLE, 0, berth, self.payload.wrapper)
        tree = self.node.start(self, step, log_files(self.sandbox), self.node.cpus_of(berth))
        self.trees[tree] = 0
        self._launched([tree.root])

    def _launched(self, pids: list[int]) -> None:
        self.commanding = True
        if self.resumable:
            sandbox.mark_saving(self.sandbox, False)
        if self.payload.timeout:
            self.node.limits[self] = self.clock + self.payload.timeout - self.assignment.spent
        self.resumable = self.payload.checkpoint is not None
        self.announce(pids)

    def _rank_ended(self, rank: int, code: int, error: str | None) -> None:
        self.exit_code, self.error = code, error
        if self.payload.outputs and not error:
            self.error = sandbox.complaint(self._missing_outputs())
        self._settle()

    def _missing_outputs(self) -> list[str]:
        """Checked here, where the files were written: another host may not see them yet."""
        return [
            output.name
            for output in self.payload.outputs
            if not (output.optional or matches(self.sandbox, output.name))
        ]

    def _wind_up(self) -> None:
        for tree in (*self.trees, *self.helpers):
            self.node.endings.terminate(tree)
        self._settle()

    def _settle(self) -> None:
        if not (self.trees or self.helpers or self.over):
            self.over = True
            self._on_end(self)
