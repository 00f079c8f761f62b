"""Run each distinct `setup` once on this worker, while the attempts that need it wait."""

import contextlib
import time
lazy import shutil

from gapfit.payload.files import LOGS
from gapfit.pilot import setups
from gapfit.pilot.attempt import Attempt, describe_exit
from gapfit.pilot.libc import Env
from gapfit.pilot.node import Berth, Node
from gapfit.pilot.spawn import Step, log_files, make_folder
from gapfit.pilot.trees import Tree


class Run:
    def __init__(self, node: Node, folder: str, lines: str, attempt: Attempt) -> None:
        self.exports: Env | None = None
        self.waiting = [attempt]
        self.failed = False
        self._node, self._folder = node, folder
        make_folder(folder)
        devices = {name.encode(): value.encode() for name, value in node.devices_of(Berth([], [])).items()}
        env = attempt.origin.env | devices | {b"GAPFIT_SANDBOX": folder.encode()}
        step = Step(setups.setup_command(lines, folder), attempt.origin.folder or folder, env, ours=True)
        self._tree = node.start(self, step, log_files(folder), set())
        node.limits[self] = time.monotonic() + setups.TIME_LIMIT

    def out_of_time(self) -> None:
        if self._tree in self._node.owners:
            self._node.endings.terminate(self._tree)

    def reaped(self, tree: Tree) -> None:
        self._node.limits.pop(self, None)
        code, error = describe_exit(tree.status or 0)
        waiting, self.waiting = [attempt for attempt in self.waiting if not attempt.over], []
        try:
            self.exports = setups.read_exports(self._folder)
        except OSError:
            self.failed = True
            for attempt in waiting:
                for log in LOGS:
                    with contextlib.suppress(OSError):
                        shutil.copyfile(f"{self._folder}/{log}", f"{attempt.sandbox}/{log}")
                attempt.fail(code or None, f"its setup failed: {error or 'it left the shell early'}")
            return
        for attempt in waiting:
            attempt.base = self.exports
            attempt.advance()


class Setups:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._runs: dict[tuple[int, str], Run] = {}
        self._count = 0

    def run_for(self, attempt: Attempt, lines: str) -> None:
        """The attempt advances once it has the exports."""
        key, node = (attempt.assignment.origin, lines), self._node
        if (run := self._runs.get(key)) is None or run.failed:
            self._count += 1
            try:
                self._runs[key] = Run(node, f"{node.folder}/setups/{node.seat.rank}.{self._count}", lines, attempt)
            except OSError as error:
                attempt.not_started(error)
        elif run.exports is None:
            run.waiting.append(attempt)
        else:
            attempt.base = run.exports
            attempt.advance()

    def stop(self) -> None:
        for run in self._runs.values():
            run.out_of_time()
