"""What a replay with pilots gained, and what it cost other users, beside the same log with none."""

from statistics import fmean
from typing import NamedTuple

from gapfit.launcher.report.summary import hours, node_seconds, summarise
from gapfit.launcher.simulator.logs import Log
from gapfit.launcher.simulator.model import Replay
from gapfit.workspace.report import Change, Report, Simulation, Waste

WARM_UP = 200  # jobs that fill the machine, which starts empty


class Trial(NamedTuple):
    log: str
    policy: str
    mix: str | None
    seed: int


def _percent(part: float, whole: float) -> float | None:
    return round(100 * part / whole, 2) if whole > 1e-3 else None


def _change(without: float, with_pilots: float) -> Change:
    return Change(round(without, 3), round(with_pilots, 3), _percent(with_pilots - without, without))


def compare(log: Log, trial: Trial, replay: Replay, baseline: Replay) -> Report:
    """From the first submission after the warm-up to the last. A short log cannot spare one, and is measured whole."""
    warm_up = WARM_UP if len(log.jobs) >= 2 * WARM_UP else 0
    jobs = log.jobs[warm_up:]
    window = opens, closes = jobs[0].submit, jobs[-1].submit
    both = baseline, replay
    used = [node_seconds(run.natives, *window) for run in both]
    waits = [[span.start - job.submit for job, span in zip(jobs, run.natives[warm_up:], strict=True)] for run in both]
    idle, kept = log.nodes * (closes - opens) - used[0], node_seconds(replay.work, *window)
    report = summarise(window, replay.samples, replay.pilots, replay.given_back, harvested=kept)
    cut = node_seconds(replay.cut, *window)
    report.waste = Waste(hours(cut), 0.0, hours(report.node_hours.wasted * 3600 - cut))
    report.start, report.end = (moment + (log.epoch or 0) for moment in window)
    report.simulation = Simulation(
        **trial._asdict(),
        nodes=log.nodes,
        jobs=len(log.jobs),
        warm_up=warm_up,
        dropped=log.dropped,
        idle_without_pilots=hours(idle),
        harvest=_percent(kept - (used[0] - used[1]), idle),
        waste=_percent(node_seconds(replay.pilots, *window) - kept, idle),
        wait=_change(*map(fmean, waits)),
        wide_wait=_change(*(fmean(each, [job.nodes for job in jobs]) for each in waits)),
    )
    return report
