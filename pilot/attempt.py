"""One attempt on a worker: its sandbox, the processes that it runs one after another, and its verdict."""

import os
import signal
import time
from typing import NamedTuple

from gapfit.payload.model import Origin, decode_payload, sandbox_path
from gapfit.payload.states import Outcome
from gapfit.pilot import sandbox
from gapfit.pilot.records import Assignment, Finished
from gapfit.pilot.spawn import Env
from gapfit.pilot.trees import Tree

_BASH = ["bash", "--norc", "-o", "pipefail"]  # without --norc, bash reads ~/.bashrc if it was started below sshd
_LONGEST_ARGUMENT = 32_000  # characters that always fit Linux's 128 KiB


class Step(NamedTuple):
    argv: list[str]
    cwd: str
    ours: bool  # the program is gapfit's choice, not the user's


class Chore(NamedTuple):
    """What comes before the command. It is a process, so that it holds up no other payload, and can be killed."""

    argv: list[str]
    failure: str
    target: str | None = None  # a path whose folder it needs


def describe_exit(status: int) -> tuple[int, str | None]:
    """The exit code as a shell gives it, and what went wrong, if anything."""
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return code, f"exit status {code}" if code else None
    return 128 - code, f"ended by signal {-code} ({signal.strsignal(-code)})"


class Attempt:
    def __init__(self, assignment: Assignment, origin: Origin, pilot_folder: str, slots: list[int]) -> None:
        self.assignment = assignment
        self.origin = origin
        self.slots = slots
        self.payload = decode_payload(assignment.spec)
        self._own = sandbox_path(pilot_folder, assignment.id, assignment.attempt)
        self.sandbox = assignment.resume_in or self._own
        self.base = origin.env  # replaced by the exports of its setup
        self.started = time.time()
        self.clock = time.monotonic()
        self.chores: list[Chore] = []
        self.resumable = False  # it has a checkpoint, and its command has run in this sandbox
        self.saving = False  # it has taken its checkpoint's signal, and its grace is not over
        self.tree: Tree | None = None
        self.verdict: tuple[Outcome, str] | None = None  # set when we end it

    @property
    def commanding(self) -> bool:
        """Whether its tree is that of its command."""
        return self.tree is not None and not self.chores

    def prepare(self) -> bool:
        """Returns False if the sandbox to resume in is gone."""
        if not sandbox.prepare(self._own, self.assignment.resume_in):
            return False
        if self.assignment.resume_in:
            self.resumable = True
            if wait := sandbox.busy_for(self.sandbox):
                self.chores.append(Chore(["sleep", f"{wait:.1f}"], "cannot wait for its last attempt to end"))
            return True
        for source in self.payload.inputs:
            target = f"{self.sandbox}/{source.name}"
            argv = ["cp", "-RLT", "--reflink=auto", "--", source.url, target]
            self.chores.append(Chore(argv, f"cannot copy its input {source.name!r}", target))
        return True

    def next_step(self) -> Step:
        payload = self.payload
        if self.chores:
            if target := self.chores[0].target:
                os.makedirs(os.path.dirname(target), exist_ok=True)
            return Step(self.chores[0].argv, self.sandbox, ours=True)
        if self.resumable:
            sandbox.mark_saving(self.sandbox, False)
        self.clock = time.monotonic()
        cwd = payload.cwd or (self.sandbox if payload.inputs or payload.outputs else self.origin.folder)
        if isinstance(payload.command, list):
            return Step(payload.wrapper + payload.command, cwd, ours=False)
        arguments = ["-c", "--", payload.command]
        if len(payload.command) > _LONGEST_ARGUMENT:
            arguments = [f"{self.sandbox}/.gapfit-command"]
            with open(arguments[0], "w", encoding="utf-8") as file:
                file.write(payload.command)
        return Step(payload.wrapper + _BASH + arguments, cwd, ours=not payload.wrapper)

    def environment(self, cwd: str) -> Env:
        env = self.base.copy()
        env.setdefault(b"OMP_NUM_THREADS", b"%d" % self.assignment.cores)
        for name, value in self.payload.env.items():
            env[name.encode()] = value.encode()
        env[b"PWD"] = cwd.encode()
        env[b"GAPFIT_ID"] = b"%d" % self.assignment.id
        env[b"GAPFIT_ATTEMPT"] = b"%d" % self.assignment.attempt
        env[b"GAPFIT_SANDBOX"] = self.sandbox.encode()
        return env

    def missing_output(self) -> str | None:
        """Checked here, where the files were written: another host may not see them yet."""
        for output in self.payload.outputs:
            import glob

            if not glob.glob(output.name, root_dir=self.sandbox):
                return f"it did not make its output {output.name!r} in its sandbox"
        return None

    def result(self, rank: int, exit_code: int | None, error: str | None) -> Finished:
        outcome, error = self.verdict or (Outcome.FAILED if error else Outcome.SUCCEEDED, error)
        outcome = Outcome.SAVED if self.saving else outcome
        cpu, peak = self.tree.usage if self.tree else (0.0, 0)
        usage, given = (time.monotonic() - self.clock, cpu, peak), self.assignment
        return Finished(given.id, given.turn, rank, self.started, outcome, *usage, exit_code, error, self.resumable)
