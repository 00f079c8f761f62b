"""What Slurm's `sacct` prints, in columns of fixed width or with a delimiter."""

import csv
import math
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import chain

from gapfit.launcher.simulator.model import LoggedJob
from gapfit.payload.errors import InputError
from gapfit.payload.text import at

COMMAND = (
    "sacct --allusers --allocations --parsable2 --partition=NAME --starttime=now-30days "
    "--format=JobID,Submit,Eligible,Elapsed,Timelimit,NNodes"
)
# Each need is met by the first of its alternatives whose columns are all there.
_NEEDS = {
    "JobID": ["jobid", "jobidraw"],
    "Submit": ["submit", "eligible"],
    "Elapsed": ["elapsedraw", "elapsed", "start end"],
    "Timelimit": ["timelimitraw", "timelimit"],
    "NNodes": ["nnodes", "allocnodes"],
}
_KNOWN = {name for choices in _NEEDS.values() for choice in choices for name in choice.split()}
_NEVER = ("", "unknown", "none")
_CLOCK = re.compile(r"(?:(?:(\d{1,6})-)?(\d{1,6}):)?(\d\d?):(\d\d)")


def is_header(line: str) -> bool:
    return not _KNOWN.isdisjoint(re.findall(r"\w+", line.lower()))


def _moment(text: str) -> float | None:
    """A time with no zone is in this host's, as sacct prints it."""
    if text.lower() in _NEVER:
        return None
    return float(text) if re.fullmatch(r"\d{1,11}", text) else datetime.fromisoformat(text).timestamp()


def _clock(text: str) -> float:
    if not (found := _CLOCK.fullmatch(text)):
        raise ValueError(text)
    return float(sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)))


def _count(text: str) -> float:
    """Some versions print 1536 as 1.50K. A spreadsheet's 1.536 is refused, and its 1536.0 is not."""
    if not (found := re.fullmatch(r"(\d{1,10}(?:\.\d+(?=K)|\.0)?)(K?)", text)):
        raise ValueError(text)
    return float(found[1]) * (1024 if found[2] else 1)


def _limit(text: str, read: Callable[[str], float]) -> float:
    return math.inf if text.lower().startswith(("unlimited", "partition")) else read(text) if text else 0.0


_READERS: dict[str, Callable[[str], float | None]] = {
    **dict.fromkeys(("submit", "eligible", "start", "end"), _moment),
    **dict.fromkeys(("nnodes", "allocnodes", "elapsedraw"), _count),
    "elapsed": _clock,
    "timelimit": lambda text: _limit(text, _clock),
    "timelimitraw": lambda text: _limit(text, lambda minutes: 60 * _count(minutes)),
}


def _job(row: dict[str, str], name: str) -> LoggedJob:
    def first(*columns: str) -> float | None:
        for column in filter(row.__contains__, columns):
            try:
                if (value := _READERS[column](row[column])) is not None:
                    return value
            except ValueError, OverflowError:
                cure = "unset SLURM_TIME_FORMAT, and " * (_READERS[column] is _moment)
                cure += f"save the output of `{COMMAND}` as it is"
                raise InputError(f"cannot read {row[column][:40]!r} in the column {column}: {cure}") from None
        return None

    if (run := first("elapsedraw", "elapsed")) is None:
        start, end = first("start"), first("end")
        run = end - start if start and end else 0.0
    # Until it was eligible it was held or dependent, and did not wait for nodes.
    if (submit := first("eligible", "submit")) is None:
        submit = run = 0.0
    return LoggedJob(submit, name, round(first("nnodes", "allocnodes") or 0), run, first(*_NEEDS["Timelimit"]) or 0)


def _splitter(header: str, rule: str) -> Callable[[str], list[str]]:
    if re.fullmatch(r"-[- ]*", rule.strip()):
        columns = [slice(*dashes.span()) for dashes in re.finditer("-+", rule)]
        return lambda line: [line[column] for column in columns]
    found = re.search(r'[^\w" ]', header.rstrip())
    if not found:
        return str.split
    if found[0] == "|" and '"' not in header:  # sacct quotes nothing
        return lambda line: line.split("|")
    return lambda line: next(csv.reader([line], delimiter=found[0], skipinitialspace=True))


def parse(path: str, lines: Iterator[tuple[int, str]]) -> list[LoggedJob]:
    """The jobs as they stand. One with no limit of its own has an endless request."""
    (number, header), second = next(lines), next(lines, (0, ""))
    split = _splitter(header, second[1])
    names = [name.strip().lower() for name in split(header)]
    missing = [need for need, ways in _NEEDS.items() if not any(set(way.split()) <= set(names) for way in ways)]
    if missing:
        raise at(path, number, f"there is no column for {', '.join(missing)}: save the output of `{COMMAND}`")
    jobs, steps = [], 0
    for number, line in chain([second], lines):
        if line == header or not line.strip("-|,; \t\n"):  # the output of several commands may have been joined
            continue
        cells = split(line)
        if "jobname" in names and (extra := len(cells) - len(names)) > 0:  # a name may hold the delimiter
            del cells[(place := names.index("jobname")) : place + extra]
        if len(cells) != len(names):
            raise at(path, number, f"{len(cells)} columns under a header of {len(names)}: mend or remove the line")
        row = dict(zip(names, map(str.strip, cells), strict=True))
        name = row.get("jobid") or row.get("jobidraw", "")
        # A narrow column can cut off the suffix that marks a step, but a step also has no limit.
        if "." in name or (name.endswith("+") and not any(map(row.get, _NEEDS["Timelimit"]))):
            steps += 1
            continue
        try:
            jobs.append(_job(row, name))
        except InputError as error:
            raise at(path, number, error) from None
    if steps and not jobs:
        raise InputError(f"{path} has only job steps, whose JobID has a point: save the output of `{COMMAND}` as it is")
    return jobs
