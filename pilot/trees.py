"""Keep track of whole process trees, whatever their members do to leave them.

Each tree's root starts a session of its own. This process adopts every orphan below it, so an unexpected child is
the remains of some tree. It is traced by its session, else by the mark that it inherited: a number kept in a resource
limit that Linux no longer enforces. One that has shed both belongs to any of the trees that were alive when it was
found, and ends with the last of them.
"""

import contextlib
import itertools
import os
import re
import resource
import signal
from collections.abc import Callable, Iterable

from gapfit.pilot.libc import adopt_orphans
from gapfit.pilot.shared_memory import free_mapped

_RLIMIT_LOCKS = 10


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # it has just ended, or is not ours to read
        return b""


def children(pid: int) -> list[int]:
    # psutil would read all of /proc for each tree, which is too slow for a node full of payloads.
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def family(roots: Iterable[int]) -> list[int]:
    """These and all below them, parents first."""
    pids = list(roots)
    for pid in pids:
        pids += children(pid)
    return pids


def _handles(pid: int, number: int) -> bool:
    """Whether it catches the signal, or blocks it to take it when it likes."""
    lines = _read(f"/proc/{pid}/status").splitlines()
    return any(int(line[7:], 16) >> (number - 1) & 1 for line in lines if line.startswith((b"SigCgt:", b"SigBlk:")))


def _is_filter(pid: int) -> bool:
    """Like `tee`: it reads a pipe, and so ends after whatever writes to that."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:") and not children(pid)
    return False


def signal_each(pids: Iterable[int], *numbers: int) -> None:
    for pid, number in itertools.product(pids, numbers):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def offer(pids: list[int], number: int) -> None:
    """Signal those that handle the signal, so that none dies of it."""
    signal_each([pid for pid in pids if _handles(pid, number)], number)


def ask(pids: list[int], number: int) -> bool:
    """Signal a family so that it can answer. Returns whether any of its processes handles the signal.

    A shell gets it before its child, and so dies before it could go on to its next command. A filter that would
    die of it is left out, or the program that writes to it would die of SIGPIPE.
    """
    handles = {pid: _handles(pid, number) for pid in pids}
    heard = any(handles.values())
    signal_each([pid for pid in pids if handles[pid] or not (heard and _is_filter(pid))], number, signal.SIGCONT)
    return heard


def _signal_below(roots: Iterable[int], number: int) -> set[int]:
    """Signal whole process groups, which a fork cannot outrun. Returns the sessions that were met."""
    groups, sessions, pids = set(), set(), family(roots)
    if number == signal.SIGKILL:
        free_mapped(pids)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
            sessions.add(os.getsid(pid))
    for group in groups - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
    return sessions


def kill_all_below() -> None:
    """Kill and reap every process that this one has started or adopted."""
    own_group = os.getpgrp()
    while True:
        pids = []
        for pid in children(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) != own_group:  # a helper of the MPI library's
                    pids.append(pid)
        if not pids:
            return
        _signal_below(pids, signal.SIGKILL)
        os.waitpid(pids[0], 0)


class Tree:
    __slots__ = ("cpu", "mark", "peak", "root", "sessions", "status")

    def __init__(self, root: int, mark: int) -> None:
        self.root = root
        self.mark = mark
        self.sessions = {root}
        self.status: int | None = None  # set when the root has ended
        self.cpu = 0.0
        self.peak = 0  # bytes, of its largest process


class Forest:
    """All the trees below this process, which must have only one thread."""

    def __init__(self) -> None:
        adopt_orphans()
        self._trees: dict[int, Tree] = {}
        self._ending: list[Tree] = []
        self._strays: dict[int, set[Tree]] = {}
        self._mark = os.getpid() << 32  # unlike those of a guardian above this one
        self._can_mark = resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
        self._children = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)

    def plant(self, spawn: Callable[[], int]) -> Tree:
        self._mark += 1
        if self._can_mark:
            resource.setrlimit(_RLIMIT_LOCKS, (self._mark, resource.RLIM_INFINITY))
        root = spawn()
        tree = self._trees[root] = Tree(root, self._mark)
        return tree

    def find_strays(self) -> None:
        listing = b""
        while part := os.pread(self._children, 1 << 16, len(listing)):
            listing += part
        pids = [pid for pid in map(int, listing.split()) if pid not in self._trees]
        self._strays = {pid: self._strays.get(pid) or self._trace(pid) for pid in pids}

    def members(self, tree: Tree) -> list[int]:
        """Its orphans are those of the last `find_strays`."""
        return family(self._known_roots(tree))

    def signal(self, tree: Tree, number: int) -> None:
        tree.sessions |= _signal_below(self._roots(tree), number)

    def terminate(self, tree: Tree) -> None:
        free_mapped(family(self._roots(tree)))
        self.signal(tree, signal.SIGTERM)
        self.signal(tree, signal.SIGCONT)

    def ask(self, tree: Tree, number: int) -> bool:
        pids = family(self._roots(tree))
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                tree.sessions.add(os.getsid(pid))
        return ask(pids, number)

    def reap(self, *, spare: Callable[[Tree], bool]) -> list[Tree]:
        """The trees of which nothing is left. What outlives its root is killed, unless its tree is to be spared."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if tree := self._trees.pop(pid, None):
                    tree.status, tree.cpu = status, usage.ru_utime + usage.ru_stime
                    tree.peak = usage.ru_maxrss * 1024
                    self._ending.append(tree)
        if not self._ending:
            return []
        self.find_strays()
        gone, self._ending = self._ending, []
        if self._strays:
            for tree in gone:
                for owners in self._strays.values():
                    if len(owners) > 1:
                        owners.discard(tree)
                if {tree} in self._strays.values():
                    self._ending.append(tree)
            for tree in self._ending:
                if not spare(tree):
                    self.signal(tree, signal.SIGKILL)
        return [tree for tree in gone if tree not in self._ending]

    def _roots(self, tree: Tree) -> list[int]:
        self.find_strays()
        return self._known_roots(tree)

    def _known_roots(self, tree: Tree) -> list[int]:
        return [tree.root] * (tree.status is None) + [pid for pid, owners in self._strays.items() if owners == {tree}]

    def _trace(self, pid: int) -> set[Tree]:
        trees, session = [*self._trees.values(), *self._ending], os.getsid(pid)
        if owners := {tree for tree in trees if session in tree.sessions}:
            return owners
        marks = re.findall(rb"Max file locks +(\d+)", _read(f"/proc/{pid}/limits"))
        return {tree for tree in trees if b"%d" % tree.mark in marks} or set(trees)
