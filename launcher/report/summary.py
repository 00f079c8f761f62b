"""The part of a report that real and simulated runs share: the machine and the pilots, over a stretch of time."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise

from gapfit.launcher.simulator.model import Span
from gapfit.workspace.records import Sample
from gapfit.workspace.report import NodeHours, Report

STEPS = 300  # of a timeline, however long the run


def hours(node_seconds: float) -> float:
    return round(max(node_seconds, 0.0) / 3600, 7)


def node_seconds(spans: Iterable[Span], opens: float, closes: float) -> float:
    return sum(
        nodes * ((end if end < closes else closes) - (start if start > opens else opens))
        for _, nodes, start, end in spans
        if start < closes and end > opens
    )


class _Series:
    """The mean of a count in each step."""

    def __init__(self, opens: float, closes: float) -> None:
        self.means = [0.0] * STEPS
        self._opens, self._width = opens, (closes - opens) / STEPS or 1.0

    def add(self, count: float, start: float, end: float) -> None:
        first, last = max((start - self._opens) / self._width, 0), min((end - self._opens) / self._width, STEPS)
        for step in range(int(first), min(int(last) + 1, STEPS)) if count and last > first else ():
            self.means[step] += count * (min(last, step + 1) - max(first, step))


def summarise(
    window: tuple[float, float] | None,
    samples: Iterable[Sample],
    pilots: list[Span],
    given_back: list[Span],
    *,
    harvested: float,
    running: float = 0.0,
) -> Report:
    """Amounts come in node-seconds. The last sample holds until the window closes."""
    opens, closes = window or (0.0, 0.0)
    others, ours, idle, watched, held = (_Series(opens, closes) for _ in range(5))
    offered, causes = None, defaultdict[str, float](float)
    for sample, following in pairwise(chain(samples, [Sample(closes, 0, 0, 0, "")])):
        start, end = max(sample.time, opens), min(following.time, closes)
        if end > start and (sample.others or sample.pilots or sample.idle):
            offered = (offered or 0.0) + (sample.pilots + sample.idle) * (end - start)
            causes[sample.cause] += sample.idle * (end - start)
            for series, count in ((others, sample.others), (ours, sample.pilots), (idle, sample.idle), (watched, 1)):
                series.add(count, start, end)
    for span in pilots:
        held.add(span.nodes, span.start, span.end)
    # Pilots also run while nobody watches the machine.
    steps = zip(ours.means, held.means, watched.means, strict=True)
    shown = [seen if share > 0.999 else max(seen, known) for seen, known, share in steps]
    timeline = [
        (round(a, 2), round(b, 2), round(c, 2)) for a, b, c in zip(others.means, shown, idle.means, strict=True)
    ]
    charged = node_seconds(pilots, opens, closes)
    returned = [span for span in given_back if opens <= span.start <= closes]
    return Report(
        start=opens if window else None,
        end=closes if window else None,
        node_hours=NodeHours(
            offered=None if offered is None else hours(offered),
            charged=hours(charged),
            harvested=hours(harvested),
            running=hours(running),
            wasted=hours(charged - harvested - running),
            given_back=hours(sum(span.nodes * (span.end - span.start) for span in returned)),
        ),
        waste=None,
        idle={cause: hours(lost) for cause, lost in sorted(causes.items(), key=lambda item: -item[1]) if lost},
        pilots=sum(span.start <= closes and span.end >= opens for span in pilots),
        pilots_given_back=len(returned),
        timeline=timeline if closes > opens else [],
    )
