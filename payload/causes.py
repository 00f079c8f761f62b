"""Why a payload failed, told from how our own messages begin, which no user's text can change."""

import re
from enum import StrEnum


class Cause(StrEnum):
    INPUT_MISSING = "missing input"
    NO_REPLICA = "input without a replica"
    INPUT_CORRUPT = "corrupt input"
    INPUT = "stage-in"
    SETUP = "setup"
    START = "cannot start"
    EXIT = "exit status"
    SIGNAL = "signal"
    TIME = "time"
    MEMORY_LIMIT = "over its memory"
    MEMORY = "out of memory"
    OUTPUT_MISSING = "missing output"
    OUTPUT_CORRUPT = "corrupt output"
    OUTPUT = "stage-out"
    OTHER = "other"


_PATTERNS = {
    Cause.INPUT_CORRUPT: r"cannot read its input .*(its checksum is|it has \d+ bytes, and|it is longer than)",
    Cause.NO_REPLICA: r"cannot read its input rucio://\S+ (it has no replica|.*identifier not found)",
    # 3011 is XRootD's number for it, whose redirectors use other words than its servers.
    Cause.INPUT_MISSING: r"cannot read its input .*([Nn]o such file|answered (404|410)|\[3011\])",
    Cause.INPUT: r"cannot (read|copy) its input",
    Cause.SETUP: r"its setup ",
    Cause.START: r"cannot start",
    Cause.EXIT: r"(\S+( \d+)?: )?exit status",
    Cause.SIGNAL: r"(\S+( \d+)?: )?ended by signal",
    Cause.TIME: r"timeout: |outlasts the longest pilot",
    Cause.MEMORY_LIMIT: r"out of memory: it took",
    Cause.MEMORY: r"out of memory",
    Cause.OUTPUT_MISSING: r"it did not make its output",
    Cause.OUTPUT_CORRUPT: r"cannot deliver .*arrived with the checksum",
    Cause.OUTPUT: r"cannot deliver",
}


def cause_of(error: str) -> Cause:
    return next((cause for cause, pattern in _PATTERNS.items() if re.match(pattern, error)), Cause.OTHER)
