"""A payload's states, the moves between them, and the ways in which an attempt ends."""

from collections.abc import Iterable, Mapping
from enum import StrEnum


class State(StrEnum):
    WAITING = "waiting"
    READY = "ready"
    STAGING_IN = "staging-in"
    ASSIGNED = "assigned"
    RUNNING = "running"
    STAGING_OUT = "staging-out"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"


UNSTARTED = (State.READY, State.STAGING_IN, State.ASSIGNED)
IN_PILOT = (State.STAGING_IN, State.ASSIGNED, State.RUNNING)
ACTIVE = (*IN_PILOT, State.STAGING_OUT)
UNFINISHED = (State.READY, *ACTIVE)

MOVES: dict[State, set[State]] = {
    State.READY: {State.STAGING_IN, State.ASSIGNED, State.CANCELLED},
    State.STAGING_IN: {State.ASSIGNED, State.READY, State.FAILED, State.CANCELLED},
    State.ASSIGNED: {State.RUNNING, State.READY, State.CANCELLED},
    State.RUNNING: {State.STAGING_OUT, State.FINISHED, State.FAILED, State.READY, State.CANCELLED},
    State.STAGING_OUT: {State.FINISHED, State.FAILED, State.READY, State.CANCELLED},
    State.FINISHED: {State.READY},
    State.FAILED: {State.READY, State.STAGING_OUT},
    State.CANCELLED: {State.READY, State.STAGING_OUT},
}


def any_in(counts: Mapping[State, int], states: Iterable[State]) -> bool:
    return any(counts[state] for state in states)


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # its own failure: the only outcome that uses a retry
    KILLED = "killed"  # on the user's order
    CUT = "cut"  # its pilot was stopped
    EXPIRED = "expired"  # its pilot's time ran out
    SAVED = "saved"  # cut short, and it ended by itself within the grace of its checkpoint
    CROWDED = "crowded"  # the kernel killed it for memory that its neighbours had taken: it needs more room
    LOST = "lost"  # its pilot ended without a word
