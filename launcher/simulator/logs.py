"""A scheduler's log, as the jobs that a machine of whole nodes can replay."""

import gzip
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from gapfit.launcher.report.wording import tally
from gapfit.launcher.simulator import sacct, swf
from gapfit.launcher.simulator.model import LoggedJob
from gapfit.payload.errors import InputError
from gapfit.payload.text import STDIN, at

_WANTED = f"give a log in SWF, or the output of `{sacct.COMMAND}`"


class Log(NamedTuple):
    jobs: list[LoggedJob]  # by submit time, then as in the file
    nodes: int
    dropped: dict[str, int]  # by reason
    epoch: float | None  # the Unix time at which the log's clock reads 0, if that is known

    def overload(self) -> str | None:
        """A warning, if the jobs cannot have run on whole nodes of such a machine."""
        span = max(job.submit + job.run for job in self.jobs) - self.jobs[0].submit
        if (load := sum(job.nodes * job.run for job in self.jobs) / (self.nodes * span)) <= 1.1:
            return None
        cure = "check --nodes and --cores-per-node, and that the log is of one partition whose jobs take whole nodes"
        return f"The jobs ask for {load:.0%} of the machine, so its queue only grows: {cure}."


def _lines(path: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank. Only comments and job names can hold more than ASCII, so stray bytes do no harm."""
    try:
        opener = gzip.open if path.lower().endswith(".gz") else open
        with opener("/dev/stdin" if path == STDIN else path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise at(path, number, "this is not plain text: unpack it, or save it as UTF-8")
                if line.strip():
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _fault(job: LoggedJob, largest: int) -> str | None:
    if job.run <= 0:
        return "with no run time"
    if job.request <= 0:
        return "with no time limit"
    if job.nodes <= 0:
        return "with no size"
    return "bigger than the machine" if job.nodes > largest else None


def read_log(path: str, nodes: int | None = None, cores_per_node: int | None = None) -> Log:
    """SWF or `sacct` output. The latter counts nodes, and so has no use for `cores_per_node`."""
    lines = _lines(path)
    if (first := next(lines, None)) is None:
        raise InputError(f"{path} is empty: {_WANTED}")
    opening, lines = first[1].lstrip(), chain([first], lines)
    epoch: float | None
    if opening[0] == ";" or (opening[0].isdigit() and not {"|", ":"} & set(opening)):
        found, header = swf.parse(path, lines)
        (nodes, cores), epoch = swf.machine(header, nodes, cores_per_node), header.get("unixstarttime")
    elif sacct.is_header(opening):
        found, cores, epoch = sacct.parse(path, lines), 1, 0
    else:
        raise at(path, first[0], f"this is neither SWF nor the header of sacct's output: {_WANTED}")
    if not nodes:
        raise InputError(f"{path} does not say how many nodes the machine has: give --nodes")
    # The scheduler expects a job with no limit of its own to last as long as any may.
    longest = max((job.run if job.request == math.inf else job.request for job in found), default=0.0)
    jobs, dropped = [], Counter[str]()
    for job in sorted(found, key=lambda job: job.submit):
        if fault := _fault(job, nodes * cores):
            dropped[fault] += 1
        else:
            request = min(job.request, longest)
            jobs.append(LoggedJob(job.submit, job.id, math.ceil(job.nodes / cores), min(job.run, request), request))
    if not jobs:
        raise InputError(f"{path} has no job that can be replayed{f': {tally(dropped)}' if dropped else ''}")
    return Log(jobs, nodes, dict(dropped), epoch)
