"""Which running pilots give way, by ending now or sooner than they would have."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gapfit.launcher.planner.limits import Limits
from gapfit.launcher.planner.model import Cancel, Held, Queue, Trim
from gapfit.launcher.planner.room import Ceiling
from gapfit.payload.units import format_duration

RESTART = 120.0  # what a node loses between two pilots
SAVING = 120.0  # what a payload loses by a checkpoint
LAST_MOMENTS = 15.0  # a pilot that would have less left is ended


class _Option(NamedTuple):
    cost: float
    nodes: int
    pilot: int


def loss(pilot: Held, now: float, end: float = 0.0) -> float:
    """The node-seconds that are lost if it ends then, or else now, and not at its limit."""
    lost = pilot.nodes * RESTART
    for nodes, started, time, saved in pilot.work:
        if not now < started + time <= end:
            lost += nodes * (min(now - started, SAVING) if saved else now - started)
    return lost


def _cheapest(options: list[_Option], need: int) -> list[_Option]:
    """Enough nodes at little cost: the best bargains, topped up by whichever one pilot does that most cheaply."""
    taken: list[_Option] = []
    best, least, cost, short = options, math.inf, 0.0, need
    for option in sorted(options, key=lambda option: option.cost / option.nodes):
        if option.nodes < short:
            taken.append(option)
            cost, short = cost + option.cost, short - option.nodes
            continue
        chosen, spare = [option], option.nodes - short
        for other in sorted(taken, reverse=True):
            if other.nodes <= spare:
                spare -= other.nodes
            else:
                chosen.append(other)
        if (total := sum(it.cost for it in chosen)) < least:
            best, least = chosen, total
    return best


def give_way(
    pilots: list[Held], queue: Queue, ceilings: list[list[Ceiling]], limits: Limits, now: float
) -> Iterator[Cancel | Trim]:
    """Earlier moments and narrower zones come first, since what is freed for those also serves the others."""
    ends = {pilot.id: pilot.end for pilot in pilots}
    reasons: dict[int, str] = {}
    sizes = [sum(zone.ours.values()) for zone in queue.zones]
    due = [(ceiling, zone) for zone, falling in enumerate(ceilings) for ceiling in falling if ceiling.job]
    for (time, nodes, job), zone in sorted(due, key=lambda entry: (entry[0].time, sizes[entry[1]])):
        held = queue.zones[zone].ours
        inside = [pilot for pilot in pilots if pilot.id in held and ends[pilot.id] > time]
        if (need := sum(held[pilot.id] for pilot in inside) - nodes) > 0 and (time <= now or limits.trims):
            options = [_Option(loss(pilot, now, time), held[pilot.id], pilot.id) for pilot in inside]
            for option in _cheapest(options, need):
                ends[option.pilot] = time
                reasons[option.pilot] = f"job {job} " + (
                    f"is due in {format_duration(time - now)}" if time > now else "can start on its nodes"
                )
    for pilot in pilots:
        if reason := reasons.get(pilot.id):
            seconds = limits.until(ends[pilot.id], pilot.started)
            over = pilot.started + seconds < now + LAST_MOMENTS
            yield Cancel(pilot.id, reason, given_back=True) if over else Trim(pilot.id, seconds, reason)
