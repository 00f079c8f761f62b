"""What Moab and Maui say of their plans, which Torque itself does not know."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gapfit.launcher.batch.base import BatchError
from gapfit.launcher.batch.formats import document, parse_seconds

ENDLESS = 100 * 86400  # from here on, Maui writes INFINITY
_EVERYWHERE = "ALL"


class Window(NamedTuple):
    """So much is free from now for so long. Windows are alternatives, and do not add up."""

    nodes: int | None  # that have any free processor
    processors: int | None
    seconds: float


def _xml(output: str) -> Iterator[tuple[str, Window]]:
    root = document(output, "Data", "showbf")
    sample, partitions = root.find(".//job"), root.findall(".//par")
    if sample is None or not partitions:
        raise ValueError
    for partition in partitions:
        for it in partition if partition.attrib["Name"] != "template" else ():
            if int(it.attrib["starttime"]) <= int(sample.attrib["time"]):
                counts = int(it.attrib["nodecount"]), int(it.attrib["proccount"])
                yield partition.attrib["Name"], Window(*counts, parse_seconds(it.attrib["duration"]))


def _table(header: str, body: str) -> Iterator[tuple[str, Window]]:
    """Versions differ in the order of the columns."""
    for line in body.splitlines():
        row = dict(zip(header.lower().split(), line.split(), strict=False))
        if row.get("nodes", "").isdecimal() and "startdate" in row and not parse_seconds(row["startoffset"]):
            processors = int(row.get("tasks") or row["procs"])
            yield row["partition"], Window(int(row["nodes"]), processors, parse_seconds(row["duration"]))


def _sentences(output: str) -> Iterator[tuple[str, Window]]:
    partition = _EVERYWHERE
    pattern = r"^\s*partition (\S+):|(\d+) (proc|node)s? available (?:for +(\S+)|with no time ?limit)"
    for name, count, unit, duration in re.findall(pattern, output, re.MULTILINE):
        partition = name or partition
        if count:
            nodes, processors = (int(count), None) if unit == "node" else (None, int(count))
            yield partition, Window(nodes, processors, parse_seconds(duration))


def parse_showbf(output: str) -> list[list[Window]]:
    """The windows of each partition, from any of the three formats."""
    if "<Data" in output:
        rows = _xml(output)
    elif header := re.search(r"^\s*Partition +(Tasks|Procs) .*$", output, re.MULTILINE):
        rows = _table(header[0], output[header.end() :])
    elif re.search(r"(procs?|nodes?|resources) (not )?available", output):
        rows = _sentences(output)
    else:
        raise BatchError(f"showbf gave no backfill window: {' '.join(output[-200:].split())}")
    partitions = defaultdict(list)
    try:
        for name, window in rows:
            partitions[name].append(window._replace(seconds=math.inf) if window.seconds >= ENDLESS else window)
    except KeyError, ValueError:
        raise BatchError(f"showbf's answer has an unknown form: {' '.join(output[:300].split())}") from None
    # A job does not span partitions, so their sum is of use only when they are not given.
    return [windows for name, windows in partitions.items() if name != _EVERYWHERE or len(partitions) == 1]


def parse_eligible(output: str) -> list[str]:
    """The jobs of `showq -i`: those that no hold or policy blocks, by priority. A star marks a reservation."""
    if not re.search(r"^\s*job(id|name) +priority", output, re.MULTILINE | re.IGNORECASE):
        raise BatchError(f"showq gave no list of jobs: {' '.join(output[-200:].split())}")
    return re.findall(r"^ *(\d+(?:\[\d+\])?)[^\s*]*\*? +-?\d[\d.]* +[\d.]+ ", output, re.MULTILINE)


def whole_nodes(window: Window, cores: int, loose: list[int]) -> int:
    """At least so many of its nodes have this many cores free. `loose` are the free cores of nodes with fewer."""
    if window.processors is None:
        return max((window.nodes or 0) - len(loose), 0)
    without_loose = (window.processors - sum(loose)) // cores
    if window.nodes is None:
        return max(without_loose, 0)
    return min(max(without_loose, window.processors - window.nodes * (cores - 1), 0), window.nodes)
