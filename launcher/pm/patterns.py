"""What is known of each group, and the patterns that choose groups and say what to tell of them."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gapfit.launcher.groups.direct import Group
from gapfit.launcher.pm.messages import Node, element
from gapfit.payload.fields import Check, choice, whole
from gapfit.payload.model import Streams

ANY = "*"
Values = Mapping[str, object]


def _or_any(check: Check) -> Check:
    return lambda value: value if value == ANY else check(value)


_NUMBER = _or_any(whole(0))
_GROUP: dict[str, Check] = {
    "pgid": str,
    "submitter": str,
    "totalprocs": _NUMBER,
    "state": _or_any(choice("starting", "running", "ended")),
    "exit-code": _NUMBER,
    "error": str,
    "sandbox": str,
}
_PROCESS: dict[str, Check] = {
    "rank": _NUMBER,
    "host": str,
    "pid": _NUMBER,
    "session": _NUMBER,
    "exec": str,
    "exit-code": _NUMBER,
}


@dataclass(eq=False)
class Record:
    pgid: str
    submitter: str
    programs: list[str]
    group: Group
    launched: asyncio.Event = field(default_factory=asyncio.Event)  # it has started, or never will
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def state(self) -> str:
        return "ended" if self.group.result else "running" if self.group.started else "starting"

    def as_started(self) -> Record:
        return replace(self, group=replace(self.group, result=None))

    def values(self) -> Values:
        group, result = self.group, self.group.result
        return {
            "pgid": self.pgid,
            "submitter": self.submitter,
            "totalprocs": len(self.programs),
            "state": self.state,
            "exit-code": result and result.exit_code,
            "error": result and result.error,
            "sandbox": None if group.payload.streams == Streams.DISCARD else group.sandbox,
        }

    def processes(self) -> Iterator[Values]:
        result = self.group.result
        exits = dict(enumerate(result.exits or [result.exit_code] if result else []))
        for rank, (host, pid) in enumerate(self.group.members):
            program, code = self.programs[rank], exits.get(rank)
            yield {"rank": rank, "host": host, "pid": pid, "session": pid, "exec": program, "exit-code": code}


def _meets(values: Values, wanted: Values) -> bool:
    return all(value in (ANY, values[name]) for name, value in wanted.items())


def _only(values: Values, asked: Iterable[Values]) -> Values:
    names = {name for wanted in asked for name in wanted}
    if "pid" in names:
        names.add("session")
    return {name: value for name, value in values.items() if name in names}


class Pattern(NamedTuple):
    group: Values
    processes: list[Values]

    def matches(self, record: Record) -> bool:
        return _meets(record.values(), self.group) and all(
            any(_meets(process, wanted) for process in record.processes()) for wanted in self.processes
        )


EVERYTHING = Pattern(dict.fromkeys(_GROUP, ANY), [dict.fromkeys(_PROCESS, ANY)])
Matches = dict[Record, list[Pattern]]


def read_patterns(request: Node) -> list[Pattern]:
    return [
        Pattern(node.read(_GROUP, holds=["process"]), [child.read(_PROCESS) for child in node.children])
        for node in request.children
    ]


def match(records: Mapping[str, Record], patterns: list[Pattern]) -> Matches:
    """Oldest first. A pattern that names its `pgid` costs the same however many records there are."""
    found: Matches = {}
    for pattern in patterns:
        pgid = str(pattern.group.get("pgid", ANY))
        candidates = records.values() if pgid == ANY else [records[pgid]] if pgid in records else []
        for record in filter(pattern.matches, candidates):
            found.setdefault(record, []).append(pattern)
    return {record: found[record] for record in sorted(found, key=lambda record: record.group.id)}


def describe(record: Record, patterns: list[Pattern]) -> str:
    """With each attribute that one of the patterns names, and with all its processes if one names any."""
    asked = [wanted for pattern in patterns for wanted in pattern.processes]
    processes = (element("process", _only(process, asked)) for process in record.processes()) if asked else ()
    return element("process-group", _only(record.values(), (pattern.group for pattern in patterns)), processes)


def listing(matches: Matches) -> str:
    return element("process-groups", {}, (describe(record, patterns) for record, patterns in matches.items()))
