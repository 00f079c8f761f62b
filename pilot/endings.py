"""The ways in which a guardian ends process trees. Each gets a signal first, and SIGKILL when its grace is over."""

import math
import signal
import time

from gapfit.payload.states import Outcome
from gapfit.pilot.attempt import Attempt
from gapfit.pilot.trees import Forest, Tree

GRACE = 2.0  # from SIGTERM to SIGKILL


class Endings:
    def __init__(self, forest: Forest) -> None:
        self.graces: dict[Tree, float] = {}  # when each gets SIGKILL
        self._forest = forest
        self._savers: dict[Tree, Attempt] = {}

    def forget(self, tree: Tree) -> None:
        self.graces.pop(tree, None)
        self._savers.pop(tree, None)

    def terminate(self, tree: Tree) -> None:
        if saver := self._savers.pop(tree, None):
            saver.saving = False
        if saver or tree not in self.graces:
            self.graces[tree] = min(time.monotonic() + GRACE, self.graces.get(tree, math.inf))
            self._forest.signal(tree, signal.SIGTERM)
            self._forest.signal(tree, signal.SIGCONT)

    def checkpoint(self, attempt: Attempt, outcome: Outcome, reason: str, longest: float) -> None:
        """The outcome is for if it does not save. A second call can only shorten its grace."""
        checkpoint, tree = attempt.payload.checkpoint, attempt.tree
        assert checkpoint
        assert tree
        due = time.monotonic() + min(checkpoint.grace, longest)
        if attempt.verdict:
            self.graces[tree] = min(due, self.graces.get(tree, 0.0))
            return
        self.graces[tree], self._savers[tree] = due, attempt
        attempt.saving = self._forest.ask(tree, checkpoint.signal)
        attempt.verdict = outcome, reason + ", and it does not handle its checkpoint's signal" * (not attempt.saving)

    def enforce(self, now: float) -> None:
        for tree in [tree for tree, due in self.graces.items() if due <= now]:
            if (saver := self._savers.get(tree)) and saver.saving and saver.verdict:
                outcome, reason = saver.verdict
                saver.saving, saver.verdict = False, (outcome, f"{reason}, and it was killed when its grace was over")
            self.forget(tree)
            self._forest.signal(tree, signal.SIGKILL)
