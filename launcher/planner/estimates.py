"""How long a payload will run, how much memory it will take, and which pilot should take it.

The feeder and the simulator both go by this.
"""

import math
from typing import NamedTuple

from gapfit.workspace.needs import Need
from gapfit.workspace.records import Shape, Siblings, coarse

LONGER = 1.5  # a payload that was cut short next gets this much more than it had
MINIMUM_SHARE = 2 / 3  # of its estimate, below which a payload is never tried
YOUTH = 3600.0
_REMEMBERED = 64
_ENOUGH = 20  # siblings, to judge how often they beat their estimates
_NEGLIGIBLE = 10.0
_SHORTEST_STRETCH = 1.0
_HEADROOM = 1.1
_LITTLE = 64 * 2**20  # every core has this much


class Estimate(NamedTuple):
    time: float  # with which it should finish, or do useful work if it checkpoints; 0: not known
    least: float  # with which one in four of its siblings did


def learn(siblings: Siblings, wall: float, time: float) -> None:
    """One more has succeeded. `time` is its own estimate, if it had one."""
    siblings.runs.append((wall, wall / (time or siblings.usual or wall or 1)))
    if len(siblings.runs) == _REMEMBERED:
        del siblings.runs[: _REMEMBERED // 2]
    if (count := len(siblings.runs)) <= _REMEMBERED // 2:  # later only now and then, since this runs for each result
        walls, shares = map(sorted, zip(*siblings.runs, strict=True))
        usual = walls[count * 9 // 10]
        siblings.usual = coarse(usual) if usual >= _NEGLIGIBLE else 0.0
        siblings.quick = min(max(shares[count // 4], MINIMUM_SHARE), 1.0) if count >= _ENOUGH else 1.0


def learn_peak(siblings: Siblings, peak: int) -> None:
    """Of one rank that succeeded. A larger peak counts at once, and fades over a few dozen smaller ones."""
    if peak > _LITTLE or siblings.peak:
        siblings.peak = max(peak, siblings.peak - siblings.peak // _REMEMBERED)
        siblings.peak *= siblings.peak > _LITTLE


def need_of(shape: Shape, siblings: Siblings) -> Need:
    """A missing `memory` is taken to be a little more than its siblings' peak."""
    learnt = 0 if shape.memory else int(siblings.peak * _HEADROOM)
    learnt += -learnt % 2 ** max(learnt.bit_length() - 5, 0)  # rounded up, since a pilot queues each size apart
    return Need(shape.cores, shape.gpus, shape.memory, shape.ranks, shape.nodes, shape.hosts, max(shape.room, learnt))


def estimate(shape: Shape, siblings: Siblings, longest: float = math.inf) -> Estimate:
    """`longest` is the most that any pilot could give it. A guess of ours never keeps a payload from running."""
    if shape.checkpoint:
        # It should work for as long as it may take to save, unless no pilot is that long. In any case it needs more
        # than its grace, so one that has saved for a deadline is not started again before it.
        stretch = min(shape.grace, shape.time or math.inf, (longest - shape.grace) / 2)
        return Estimate(time := shape.grace + max(stretch, _SHORTEST_STRETCH), time)
    if shape.cut:
        time = max(min(max(shape.time, siblings.usual * shape.untimed), longest), 0.0)
        return Estimate(time, time)
    time = shape.time or max(min(siblings.usual, longest), 0.0)
    return Estimate(time, time * siblings.quick)


def after_cut(shape: Shape, known: Estimate, wall: float, longest: float) -> Shape:
    """It is never again given as little as it has just had, so it cannot starve."""
    time = min(coarse(max(known.time, wall * LONGER)), longest)
    return shape._replace(time=time, cut=True, untimed=shape.untimed or not shape.time)


def favoured(age: float) -> float:
    """The longest payloads that a backfill pilot takes while it has the choice.

    Nodes that were free for long tend to stay so, and the newest pilots are the first to be given back.
    """
    return age + YOUTH
