"""One worker's share of a process group: several ranks, their streams and coprocesses, in step with other workers."""

import os
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial

from gapfit.payload.model import ALL_RANKS, Streams
from gapfit.payload.states import Outcome
from gapfit.pilot import sandbox
from gapfit.pilot.attempt import WHOLE, Attempt
from gapfit.pilot.libc import Action
from gapfit.pilot.node import Berth
from gapfit.pilot.plumbing import Plumbing
from gapfit.pilot.pmi import DESERTED, Pairs, Pmi
from gapfit.pilot.records import End, Feed, Fence, Finished, Launched, Missing, Roll, Share
from gapfit.pilot.spawn import Step, check, check_input

_DESCRIPTORS = 4  # for each rank, at most
_BATCH = 32  # ranks whose own ends of their pipes and sockets are open here at once


def _allow_descriptors(count: int) -> None:
    """Payloads inherit the limit, so it is raised only as far as needed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (needed := len(os.listdir("/proc/self/fd")) + count + 200) > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard), hard))


class Crew(Attempt):
    _then: Callable[[Pairs], None] | None = None  # what follows the fence that it waits at
    _roll: tuple[bool, ...] = ()  # what it has said in a Roll
    _told = False  # the others know that it is ending
    _released = False  # it need not wait for the others to end

    @cached_property
    def _share(self) -> Share:
        return self.assignment.share or Share([self.node.seat.rank], {self.node.seat.rank: os.uname().nodename})

    @cached_property
    def _ranks(self) -> list[int]:
        return [rank for rank, worker in enumerate(self._share.workers) if worker == self.node.seat.rank]

    @cached_property
    def _hosts(self) -> list[str]:
        return [self._share.hosts[worker] for worker in self._share.workers]

    @cached_property
    def _parts(self) -> list[int]:
        """The number of each rank's."""
        parts = enumerate(self.payload.parts)
        return [number for number, part in parts for _ in range(part.ranks)] or [0] * self.payload.ranks

    @cached_property
    def _exits(self) -> dict[int, int]:
        return {}

    @cached_property
    def _pmi(self) -> Pmi:
        name, joined = self._share.world, partial(self._call_roll, True)
        return Pmi(self.node.controls, name, self._hosts, self._ranks, self._meet, self.fail, joined)

    @cached_property
    def _plumbing(self) -> Plumbing:
        return Plumbing(self.node, self.assignment, self.payload, self.sandbox, alone=self._alone)

    @property
    def _alone(self) -> bool:
        return len(self._share.hosts) == 1

    @property
    def _leads(self) -> bool:
        return self._ranks[0] == 0

    @property
    def _waits_for_all(self) -> bool:
        """Coprocesses and inputs last as long as the whole group."""
        return bool(self.payload.coprocesses or self.payload.inputs)

    @property
    def _needs_sandbox(self) -> bool:
        payload = self.payload
        fileless = payload.streams == Streams.DISCARD or (self.assignment.attached and payload.streams != Streams.LOCAL)
        return not (self.node.seat.direct and fileless) or bool(payload.inputs or payload.outputs)

    def prepare(self) -> bool:
        if not (self._leads and self._needs_sandbox):
            return True
        found = super().prepare()
        if self.payload.streams in (Streams.MERGED, Streams.LABELLED):
            for stream in (1, 2):  # they are there even if it writes nothing
                sandbox.append(self.sandbox, stream, b"")
        return found

    def hear(self, order: Fence | End | Feed) -> None:
        if isinstance(order, Feed):
            self._plumbing.feed(order.data)
        elif isinstance(order, End):
            self._told = True
            if order.outcome == Outcome.FAILED:
                self.fail(order.exit_code, order.reason)
            else:
                self.end(order.outcome, order.reason)
        elif self._then and not (self.verdict or self.error):
            then, self._then = self._then, None
            try:
                then(order.pairs)
            except OSError as error:
                self.not_started(error)

    def result(self) -> Finished:
        self._plumbing.close()
        self._pmi.close()
        if self.commanding and (missing := self._missing_outputs()):
            if self._alone:
                self.error = self.error or sandbox.complaint(missing)
            else:
                self.node.notes.append(Missing(self.assignment.id, missing))
        if self.exit_code is None and self._exits:
            self.exit_code = next(filter(None, self._exits.values()), 0)
        result = super().result()
        result.exits = [self._exits.get(rank) for rank in self._ranks]
        return result

    def _meet(self, pairs: Pairs, then: Callable[[Pairs], None], *, last: bool = False) -> None:
        """Wait for the group's other workers, and go on with what all have brought."""
        if self._alone:
            then(pairs)
            return
        self._then = then
        self.node.notes.append(Fence(self.assignment.id, pairs, last))

    def _command(self) -> None:
        if self.payload.inputs or self.assignment.resume_in:  # the programs may be among them
            self._meet({}, self._get_ready)
        else:
            self._get_ready({})

    def _get_ready(self, _: Pairs) -> None:
        """No rank starts anywhere until every worker has found its programs and directories."""
        payload = self.payload
        if self._needs_sandbox and not self._leads:
            os.makedirs(self.sandbox, exist_ok=True)
        parts, places = payload.parts or [WHOLE], zip(self._ranks, self.berths, strict=True)
        steps = [self.step(parts[self._parts[rank]], rank, berth, payload.wrapper) for rank, berth in places]
        held = Berth(
            [slot for berth in self.berths for slot in berth.slots],
            [one for berth in self.berths for one in berth.devices],
        )
        beside = [self.step(part, -1 - number, held, []) for number, part in enumerate(payload.coprocesses)]
        for step in {(step.argv[0], step.cwd, step.env.get(b"PATH")): step for step in steps + beside}.values():
            check(step)
        lines: Pairs = {}
        for rank, step, berth in zip(self._ranks, steps, self.berths, strict=True):
            if payload.stdin and self._reads(rank):
                check_input(os.path.join(step.cwd, payload.stdin))
            lines |= self._describe(rank, step, berth)
        _allow_descriptors(_DESCRIPTORS * (len(steps) + len(beside)))
        self._meet(lines, lambda all_lines: self._launch(steps, beside, held, all_lines))

    def _reads(self, rank: int) -> bool:
        return self.payload.stdin_rank in (rank, ALL_RANKS)

    def _describe(self, rank: int, step: Step, berth: Berth) -> Pairs:
        """What the other workers must know of it before any rank starts."""
        return {}

    def _start_ranks(self, steps: list[Step], lines: Pairs) -> list[int]:
        places = list(zip(self._ranks, steps, map(self.node.cpus_of, self.berths), strict=True))
        for first in range(0, len(places), _BATCH):
            batch = places[first : first + _BATCH]
            # All are wired up first: between two spawns the caches are cold, and the same code takes far longer.
            with ExitStack() as ends:
                wiring = [self._wire(rank, step, ends) for rank, step, _ in batch]
                for (rank, step, cpus), actions in zip(batch, wiring, strict=True):
                    self.trees[self.node.start(self, step, actions, cpus)] = rank
        return [tree.root for tree in self.trees]

    def _wire(self, rank: int, step: Step, ends: ExitStack) -> list[Action]:
        streams = ends.enter_context(self._plumbing.connect(str(rank), self._reads(rank)))
        return [*streams, ends.enter_context(self._pmi.connect(rank, self._parts[rank], step.env))]

    def _launch(self, steps: list[Step], beside: list[Step], held: Berth, lines: Pairs) -> None:
        node, self.clock = self.node, time.monotonic()
        pids = self._start_ranks(steps, lines)
        for step in beside:
            del step.env[b"GAPFIT_RANK"]
            step.env[b"GAPFIT_RANKS"] = " ".join(map(str, self._ranks)).encode()
            step.env[b"GAPFIT_PIDS"] = " ".join(map(str, pids)).encode()
            with self._plumbing.connect(f"co@{os.uname().nodename}", False) as streams:
                self.helpers.add(node.start(self, step, streams, node.cpus_of(held)))
        node.notes.append(Launched(self.assignment.id, pids))
        self._launched(pids)
        self._settle()

    def _rank_ended(self, rank: int, code: int, error: str | None) -> None:
        self._exits[rank] = code
        unfinished = self._pmi.left(rank)  # which may find its last words, and fail the group with those
        if error := error or ("it ended without calling MPI_Finalize" if unfinished else None):
            self.fail(code or 1, f"rank {rank}: {error}" if self.payload.ranks > 1 else error)
        elif self._pmi.waiting:
            self.fail(1, DESERTED)
        else:
            if rank not in self._pmi.joined:
                self._call_roll(False)
            self._settle()

    def _call_roll(self, joined: bool) -> None:
        if not (joined in self._roll or self.verdict or self.error):
            self._roll += (joined,)
            self.node.notes.append(Roll(self.assignment.id, joined))

    def _wind_up(self) -> None:
        if not (self._told or self._alone):
            outcome, reason = self.verdict or (Outcome.FAILED, self.error or "")
            self.node.notes.append(End(self.assignment.id, outcome, reason, self.exit_code))
        self._told = True
        super()._wind_up()

    def _settle(self) -> None:
        if self.trees:
            return
        if self._waits_for_all and not (self._released or self.verdict or self.error):
            if not self._then:
                self._meet({}, self._release, last=True)
            return
        for tree in self.helpers:
            self.node.endings.terminate(tree)
        super()._settle()

    def _release(self, _: Pairs) -> None:
        self._released = True
        self._settle()
