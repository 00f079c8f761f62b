"""The standard streams of one worker's share of a group.

Appending from several hosts loses data on NFS, so the merged output of a group on several workers goes to rank 0 of
the pilot, which writes it.
"""

import contextlib
import os
import select
from collections.abc import Iterator

from gapfit.payload.model import Payload, Streams
from gapfit.pilot import sandbox
from gapfit.pilot.libc import Action
from gapfit.pilot.node import Node
from gapfit.pilot.records import Assignment, Fed, Output
from gapfit.pilot.spawn import log_files

_LONGEST_LINE = 1 << 16  # a longer one is broken, so that it can be labelled
_PIPE_SIZE = 1 << 20  # the most that one can be made to hold


class Plumbing:
    def __init__(self, node: Node, given: Assignment, payload: Payload, folder: str, *, alone: bool) -> None:
        self._node, self._given, self._payload, self._sandbox = node, given, payload, folder
        self._relayed = given.attached or not alone
        self._pipes: dict[int, tuple[int, bytes]] = {}  # each one's stream and label
        self._partial: dict[int, bytes] = {}
        self._common: list[int] = []  # the ends that all write to, if lines are not labelled
        self._inlets: dict[int, bytes] = {}  # what is still to be written to each
        self._feeding = self._closing = False

    @contextlib.contextmanager
    def connect(self, name: str | None, reads: bool) -> Iterator[list[Action]]:
        """How to give a child its streams. Without a name, it labels or splits its output by itself."""
        mode, theirs = self._payload.streams, list[int]()
        actions: list[Action]
        try:
            if mode == Streams.DISCARD:
                actions = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
            elif mode == Streams.LOCAL:
                actions = log_files(self._sandbox, f".{name}" if name else "")
            elif mode == Streams.LABELLED and name:
                theirs += (self._outlet(stream, f"[{name}] ".encode()) for stream in (1, 2))
                actions = [(os.POSIX_SPAWN_DUP2, end, stream) for stream, end in enumerate(theirs, 1)]
            elif self._relayed:
                self._common = self._common or [self._outlet(stream, b"") for stream in (1, 2)]
                actions = [(os.POSIX_SPAWN_DUP2, end, stream) for stream, end in enumerate(self._common, 1)]
            else:
                actions = log_files(self._sandbox)
            if reads and self._payload.stdin:
                actions.append((os.POSIX_SPAWN_OPEN, 0, self._payload.stdin, os.O_RDONLY, 0))
            elif reads and self._given.attached:
                end, inlet = os.pipe()
                os.set_blocking(inlet, False)
                theirs.append(end)
                self._inlets[inlet] = b""
                actions.append((os.POSIX_SPAWN_DUP2, end, 0))
            yield actions
        finally:
            for end in theirs:
                os.close(end)

    def feed(self, data: bytes) -> None:
        self._feeding, self._closing = True, not data
        for inlet in self._inlets:
            self._inlets[inlet] += data
        self._pour()

    def close(self) -> None:
        for end in self._common:
            os.close(end)
        for pipe in list(self._pipes):
            self._read(pipe, last=True)
        for inlet in self._inlets:
            self._node.controls.close(inlet)

    def _outlet(self, stream: int, label: bytes) -> int:
        pipe, end = os.pipe()
        self._pipes[pipe] = stream, label
        self._node.outputs.add(pipe, lambda: self._read(pipe))
        return end

    def _read(self, pipe: int, *, last: bool = False) -> None:
        (stream, label), data = self._pipes[pipe], b""
        with contextlib.suppress(BlockingIOError):
            data = os.read(pipe, _PIPE_SIZE if last else _LONGEST_LINE)
            last = last or not data
        if last:
            del self._pipes[pipe]
            self._node.outputs.close(pipe)
        if label:
            *lines, rest = (self._partial.pop(pipe, b"") + data).split(b"\n")
            if rest and (last or len(rest) > _LONGEST_LINE):
                lines.append(rest)
            elif rest:
                self._partial[pipe] = rest
            data = b"".join(label + line + b"\n" for line in lines)
        if data and self._relayed:
            node, given = self._node, self._given
            node.credit -= len(data)
            node.notes.append(Output(given.id, node.seat.rank, stream, data, None if given.attached else self._sandbox))
        elif data:
            sandbox.append(self._sandbox, stream, data)

    def _pour(self) -> None:
        board = self._node.controls
        for inlet, data in list(self._inlets.items()):
            board.remove(inlet)
            try:
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(inlet, data) :]
                done = self._closing and not data
            except BrokenPipeError:
                done = True
            self._inlets[inlet] = data
            if done:
                del self._inlets[inlet]
                os.close(inlet)
            elif data:
                board.add(inlet, self._pour, select.EPOLLOUT)
        if self._feeding and not any(self._inlets.values()):
            self._feeding = False
            self._node.notes.append(Fed(self._given.id, bool(self._inlets)))
