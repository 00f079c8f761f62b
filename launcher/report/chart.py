"""The geometry of the timeline: stacked steps, and the marks on both axes."""

import math
from datetime import datetime
from itertools import accumulate, pairwise
from typing import NamedTuple

from gapfit.launcher.report.wording import DAY, amount, is_dated, moment
from gapfit.workspace.report import Report

WIDTH, HEIGHT = 1000, 300  # of the plot, without its axes
_MOST_MARKS = 9
_TIME_STEPS = [
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
    *(DAY * days for days in (1, 2, 7, 14)),
]


class Chart(NamedTuple):
    areas: list[str]  # SVG paths of others' jobs, pilots and idle nodes
    levels: list[tuple[float, str]]  # each mark's y and label
    times: list[tuple[float, str]]
    zone: str
    step: float  # seconds
    tips: list[str]  # one for each step


def _round_step(least: float) -> int:
    """1, 2 or 5 times a power of ten."""
    power = 10 ** max(math.floor(math.log10(least)), 0)
    return int(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least))


def _area(floor: list[float], roof: list[float]) -> str:
    width = WIDTH / len(roof)
    out = "".join(f"V{y:.1f}H{(n + 1) * width:.1f}" for n, y in enumerate(roof))
    back = "".join(f"V{y:.1f}H{n * width:.1f}" for n, y in reversed(list(enumerate(floor))))
    return f"M0 {floor[0]:.1f}{out}{back}Z"


def _times(start: float, end: float, dated: bool) -> list[tuple[float, str]]:
    least = (end - start) / _MOST_MARKS
    step = next((step for step in _TIME_STEPS if step >= least), None) or DAY * _round_step(least / DAY)
    offset = datetime.fromtimestamp(start).astimezone().utcoffset() if dated else None
    shift, marks = offset.total_seconds() if offset else 0.0, []
    for count in range(math.ceil((start + shift) / step), math.floor((end + shift) / step) + 1):
        days, seconds = divmod(count * step, DAY)
        clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}" + f":{seconds % 60:02}" * (step < 60)
        day = datetime.fromordinal(datetime(1970, 1, 1).toordinal() + days) if dated else None
        date = f"{day.day} {day:%b}{f' {day.year}' * (step > 14 * DAY)}" if day else f"day {days}"
        marks.append((round(WIDTH * (count * step - shift - start) / (end - start), 1), clock if seconds else date))
    return marks


def draw(report: Report) -> Chart | None:
    start, end, timeline = report.start, report.end, report.timeline
    if start is None or end is None or end <= start or not timeline:
        return None
    top = max(math.ceil(max(map(sum, timeline)) - 0.05), 1)  # each part of a sum was rounded
    stacks = [[HEIGHT * max(1 - level / top, 0) for level in accumulate(counts, initial=0.0)] for counts in timeline]
    edges = [list(edge) for edge in zip(*stacks, strict=True)]
    rise, step = _round_step(top / 6), (end - start) / len(timeline)
    levels = [level for level in range(0, top, rise) if top - level > rise / 3] + [top]
    return Chart(
        areas=[_area(floor, roof) for floor, roof in pairwise(edges)],
        levels=[(round(HEIGHT * (1 - level / top), 1), f"{level:,}") for level in levels],
        times=_times(start, end, is_dated(report)),
        zone=datetime.fromtimestamp(start).astimezone().strftime("%Z") if is_dated(report) else "",
        step=step,
        tips=[
            "{}\nothers {}, pilots {}, idle {}".format(moment(report, start + n * step), *map(amount, counts))
            for n, counts in enumerate(timeline)
        ],
    )
