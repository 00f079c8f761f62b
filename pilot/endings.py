"""The ways in which a guardian ends process trees. Each gets a signal first, and SIGKILL when its grace is over."""

import math
import signal
import time

from gapfit.pilot.trees import Forest, Tree

GRACE = 2.0  # from SIGTERM to SIGKILL


class Endings:
    def __init__(self, forest: Forest) -> None:
        self.graces: dict[Tree, float] = {}  # when each gets SIGKILL
        self._forest = forest
        self._savers: set[Tree] = set()

    def forget(self, tree: Tree) -> None:
        self.graces.pop(tree, None)
        self._savers.discard(tree)

    def terminate(self, tree: Tree) -> None:
        if tree in self._savers or tree not in self.graces:
            self._savers.discard(tree)
            self.graces[tree] = min(time.monotonic() + GRACE, self.graces.get(tree, math.inf))
            self._forest.terminate(tree)

    def checkpoint(self, tree: Tree, number: int, due: float) -> bool:
        """Returns whether it handles the signal."""
        self.graces[tree] = due
        self._savers.add(tree)
        return self._forest.ask(tree, number)

    def shorten(self, tree: Tree, due: float) -> None:
        self.graces[tree] = min(due, self.graces.get(tree, 0.0))

    def enforce(self, now: float) -> list[Tree]:
        """Returns those that were killed while they saved."""
        over = [tree for tree, due in self.graces.items() if due <= now]
        savers = [tree for tree in over if tree in self._savers]
        for tree in over:
            self.forget(tree)
            self._forest.signal(tree, signal.SIGKILL)
        return savers
