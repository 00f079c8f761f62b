"""The Standard Workload Format of the Parallel Workloads Archive: `;` comments, then one job a line."""

import math
import re
from collections.abc import Iterable

from gapfit.launcher.simulator.model import LoggedJob
from gapfit.payload.errors import InputError
from gapfit.payload.text import at

_FIELDS = {0: "job number", 1: "submit time", 3: "run time", 4: "allocated processors", 8: "requested time"}
_HEADER = re.compile(r";\s*(MaxNodes|MaxProcs|UnixStartTime)\s*:\s*(\d{1,12})\b", re.IGNORECASE)


def _number(fields: list[str], index: int) -> float:
    try:
        if abs(value := float(fields[index])) < 1e12:
            return value
    except ValueError:
        pass
    raise InputError(f"field {index + 1}, the {_FIELDS[index]}, is {fields[index][:40]!r}: write a number, or -1")


def _job(fields: list[str]) -> LoggedJob:
    if len(fields) <= max(_FIELDS):
        raise InputError(f"a job in SWF has 18 fields with spaces between, and this has {len(fields)}: mend the line")
    _, submit, run, processors, request = (_number(fields, index) for index in _FIELDS)
    return LoggedJob(submit, fields[0], math.ceil(processors), run, request)


def parse(path: str, lines: Iterable[tuple[int, str]]) -> tuple[list[LoggedJob], dict[str, int]]:
    """The jobs as they stand, with sizes in processors; and the header's numbers, by their names in lower case."""
    jobs, header = [], {}
    for number, line in lines:
        if fields := line.partition(";")[0].split():
            try:
                jobs.append(_job(fields))
            except InputError as error:
                raise at(path, number, error) from None
        elif found := _HEADER.match(line.strip()):
            header[found[1].lower()] = int(found[2])
    return jobs, header


def machine(header: dict[str, int], nodes: int | None, cores: int | None) -> tuple[int | None, int]:
    """The nodes and the cores of each. The header supplies what is not given."""
    processors, stated = header.get("maxprocs"), header.get("maxnodes")
    if processors and cores:
        return nodes or max(processors // cores, 1), cores
    if processors and (among := stated or nodes):
        return nodes or stated, math.ceil(processors / among)
    return nodes or stated or processors, cores or 1
