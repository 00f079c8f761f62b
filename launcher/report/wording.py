"""A report's figures in words, the same for the terminal and for the page."""

import math
from datetime import datetime
from typing import NamedTuple

from gapfit.payload.units import format_duration, plural
from gapfit.workspace.report import Change, Report, Simulation

DAY = 86400
NOISE = "One replay's waits are noisy, since small shifts reorder the queue: try other seeds and other logs."
_UNDATED = 1e8  # a time below this counts from the start of its log, not from 1970


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""
    share: float = 0.0  # of the whole that it is a part of


def amount(value: float) -> str:
    """At least three digits, and never an exponent."""
    return f"{value:,.{min(max(2 - math.floor(math.log10(value)), 0), 6) if value else 0}f}"


def _many(count: int, noun: str) -> str:
    return plural(count, noun).replace(str(count), f"{count:,}", 1)


def is_dated(report: Report) -> bool:
    return (report.start or 0) >= _UNDATED


def moment(report: Report, time: float, *, zone: bool = False) -> str:
    if not is_dated(report):
        return f"day {time / DAY:.1f}"
    return datetime.fromtimestamp(time).astimezone().strftime("%Y-%m-%d %H:%M" + " %Z" * zone)


def period(report: Report) -> str:
    if report.start is None or report.end is None:
        return "No pilot has run yet"
    ends = f"{moment(report, report.start)} to {moment(report, report.end, zone=True)}"
    return f"{format_duration(report.end - report.start)}, from {ends}"


def tally(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def policy(run: Simulation) -> str:
    return f"{run.policy}, with {run.mix} payloads and seed {run.seed}" if run.mix else run.policy


def setting(run: Simulation) -> list[Figure]:
    counted = f"the first {run.warm_up} are a warm-up" if run.warm_up else "all count, being too few for a warm-up"
    return [
        Figure("Log", f"{run.log}: {_many(run.jobs, 'job')} on {_many(run.nodes, 'node')}; {counted}"),
        Figure("Dropped", tally(run.dropped) or "no jobs"),
        Figure("Policy", policy(run)),
    ]


def _percent(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}z.1f}%"


def _wait(label: str, change: Change) -> Figure:
    after, before = format_duration(change.with_pilots), format_duration(change.without_pilots)
    return Figure(label, _percent(change.percent, "+"), f"{after} with pilots, {before} without")


def verdict(run: Simulation) -> list[Figure]:
    idle = f"of the {amount(run.idle_without_pilots)} node-hours that are idle without pilots"
    return [
        Figure("Harvest", _percent(run.harvest), f"{idle}, net of what others lost"),
        _wait("Others' mean wait", run.wait),
        _wait("Wait weighted by nodes", run.wide_wait),
    ]


def _part(label: str, value: float, whole: float | None, name: str) -> Figure:
    share = value / whole if whole else 0.0
    return Figure(label, amount(value), f"{share:.1%} of {name}" if whole else "", share)


def totals(report: Report) -> list[Figure]:
    hours = report.node_hours
    offered = Figure("Offered", "n/a", "known only to a launcher in backfill mode")
    if hours.offered is not None:
        offered = Figure("Offered", amount(hours.offered), "idle or held by pilots")
    gave_way = f"left of the limits of {_many(report.pilots_given_back, 'pilot')}"
    return [
        offered,
        Figure("Charged", amount(hours.charged), f"held by {_many(report.pilots, 'pilot')}"),
        _part("Harvested", hours.harvested, hours.charged, "charged"),
        *([_part("Still running", hours.running, hours.charged, "charged")] if hours.running else []),
        _part("Wasted", hours.wasted, hours.charged, "charged"),
        Figure("Given back", amount(hours.given_back), gave_way if report.pilots_given_back else "no pilot gave way"),
    ]


def wastes(report: Report) -> list[Figure]:
    if not (waste := report.waste):
        return []
    parts = {"cut short": waste.cut_short, "failed or killed": waste.failed, "idle or starting": waste.idle}
    return [_part(label, value, report.node_hours.charged, "charged") for label, value in parts.items() if value]


def idle(report: Report) -> list[Figure]:
    offered = report.node_hours.offered
    return [_part(cause or "unknown", value, offered, "offered") for cause, value in report.idle.items()]
