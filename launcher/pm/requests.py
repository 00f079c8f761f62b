"""What each request does. The pilot starts and ends the processes; this keeps their records."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from gapfit.launcher.groups.direct import DirectPilot, Event, Group, StartError
from gapfit.launcher.pm.creation import read_creation
from gapfit.launcher.pm.messages import Node, Refusal, element
from gapfit.launcher.pm.patterns import EVERYTHING, Matches, Record, describe, listing, match, read_patterns
from gapfit.payload.errors import suggest
from gapfit.payload.fields import catchable, signal_number
from gapfit.payload.model import Checkpoint
from gapfit.payload.states import Outcome
from gapfit.pilot.records import Finished

COMPONENT = "process-manager"


class Groups:
    def __init__(self, pilot: DirectPilot, announce: Callable[[str], None] | None) -> None:
        self._pilot = pilot
        self._announce = announce
        self._records: dict[str, Record] = {}
        self._live: dict[Group, Record] = {}
        self._numbers = map(str, itertools.count(1))
        self._closed = False
        self._requests: dict[str, Callable[[Node], Awaitable[str]]] = {
            "create-process-group": self._create,
            "get-process-group-info": self._get,
            "signal-process-group": self._signal,
            "kill-process-group": self._kill,
            "checkpoint-process-group": self._checkpoint,
            "wait-process-group": self._wait,
            "del-process-group-info": self._delete,
        }

    async def answer(self, request: Node) -> str:
        """Cancelling it only gives up the reply."""
        if request.tag not in self._requests:
            raise request.refusal(f"no such request: {suggest(request.tag, self._requests)}", "unknown-request")
        return await self._requests[request.tag](request)

    def hear(self, event: Event) -> None:
        group, record = event.group, self._live[event.group]
        record.launched.set()
        if event.kind == "ended":
            record.ended.set()
            del self._live[group]
        if not group.started:
            del self._records[record.pgid]
        elif self._announce:
            kind, told = "end", record
            if event.kind == "started":  # its end may have come with it
                kind, told = "start", record.as_started()
            about = {"component": COMPONENT, "type": kind, "pgid": record.pgid, "time": f"{time.time():.3f}"}
            self._announce(element("event", about, [describe(told, [EVERYTHING])]))

    async def close(self) -> None:
        """Take no more groups, and end those that run."""
        self._closed = True
        await self._end(list(self._live.values()))

    def abandon(self, reason: str) -> None:
        """The pilot is gone, and has taken these with it."""
        self._closed = True
        for group in list(self._live):
            group.result = Finished(group.id, 1, 0, 0.0, Outcome.LOST, 0.0, 0.0, 0, None, reason)
            self.hear(Event("ended", group))

    async def _create(self, request: Node) -> str:
        # In a thread, since `path` may lead to a file system that hangs.
        pgid, submitter, programs, payload = await asyncio.to_thread(read_creation, request)
        if self._closed:
            raise Refusal("stopping", "the service is stopping, and starts nothing more")
        if pgid in self._records:
            cure = "choose another, or drop its record with `del-process-group-info`"
            raise request.refusal(f"there is a group {pgid!r} already: {cure}", "duplicate-pgid")
        pgid = pgid or next(number for number in self._numbers if number not in self._records)
        try:
            group = self._pilot.create(payload)
        except StartError as error:
            raise Refusal(error.code, error) from None
        record = self._records[pgid] = self._live[group] = Record(pgid, submitter, programs, group)
        await record.launched.wait()
        if failure := group.start_error:
            raise Refusal(failure.code, failure)
        return element("process-group", {"pgid": pgid})

    def _choose(self, request: Node, *states: str) -> Matches:
        if not (patterns := read_patterns(request)):
            raise request.refusal('it names no group: add a pattern, like <process-group pgid="*"/> for all')
        found = match(self._records, patterns)
        return {record: met for record, met in found.items() if not states or record.state in states}

    async def _get(self, request: Node) -> str:
        request.read({}, holds=["process-group"])
        return listing(match(self._records, read_patterns(request) or [EVERYTHING]))

    async def _signal(self, request: Node) -> str:
        number = request.read({"signal": signal_number}, ["signal"], ["process-group"])["signal"]
        for record in (chosen := self._choose(request, "running")):
            self._pilot.signal(record.group, number)
        return listing(chosen)

    async def _checkpoint(self, request: Node) -> str:
        number = request.read({"signal": catchable}, holds=["process-group"]).get("signal", Checkpoint().signal)
        for record in (chosen := self._choose(request, "running")):
            self._pilot.signal(record.group, number, harmless=True)
        return listing(chosen)

    async def _kill(self, request: Node) -> str:
        request.read({}, holds=["process-group"])
        await self._end(list(chosen := self._choose(request, "starting", "running")))
        return listing(chosen)

    async def _end(self, records: list[Record]) -> None:
        for record in records:
            self._pilot.kill(record.group)
        for record in records:
            await record.ended.wait()

    async def _wait(self, request: Node) -> str:
        request.read({}, holds=["process-group"])
        for record in (chosen := self._choose(request)):
            await record.ended.wait()
        return listing(chosen)

    async def _delete(self, request: Node) -> str:
        request.read({}, holds=["process-group"])
        for record in (chosen := self._choose(request, "ended")):
            del self._records[record.pgid]
        return listing(chosen)
