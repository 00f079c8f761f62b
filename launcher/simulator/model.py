"""What a simulation is given, and what it gives back. Times are in the log's seconds."""

from typing import NamedTuple

from gapfit.workspace.records import Sample


class LoggedJob(NamedTuple):
    submit: float
    id: str
    nodes: int
    run: float  # never more than `request`
    request: float


class Span(NamedTuple):
    id: str
    nodes: int
    start: float
    end: float


class Replay(NamedTuple):
    natives: list[Span]  # in the order of the jobs given
    pilots: list[Span]
    work: list[Span]  # that was kept, each under its pilot's id
    cut: list[Span]  # work that was lost
    given_back: list[Span]  # from the end of each pilot that gave way, to that of its limit
    samples: list[Sample]
