"""How much to take from a source: what pilots have room for, those that could start now included, less what is held.

Handing a payload back is never free, so in doubt it takes less. All amounts are in nodes.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from gapfit.launcher.pilots.demand import expected, footprint, open_to_batch, time_left, weight
from gapfit.launcher.planner.limits import usable
from gapfit.launcher.planner.model import Demand, Prepare, Snapshot
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.snapshot import own_pilots
from gapfit.launcher.sources.base import Want
from gapfit.payload.states import UNSTARTED, State
from gapfit.workspace.needs import Size, least
from gapfit.workspace.records import Shape, coarse
from gapfit.workspace.store import Store

GROWTH = 10  # of one call over the one before, since a source does not say how large its next payloads are


class Opening(NamedTuple):
    seconds: float
    size: Size
    nodes: float


class Prospect(NamedTuple):
    """The pilots that the planner would have added at a survey, had there been work enough."""

    until: float  # when it is too old to go by
    last_pilot: int  # later ones stand on the same nodes
    openings: list[Opening]


class Prospector:
    """Asks the planner itself, so that the budget, the site's rules and others' jobs all count."""

    def __init__(self, store: Store, hurry: Callable[[], None]) -> None:
        self.wanted = False
        self._store, self._hurry = store, hurry
        self._prospect: Prospect | None = None
        self._hurried = -math.inf
        self._poll = 0.0

    @property
    def prospect(self) -> Prospect | None:
        return self._prospect if self._prospect and time.monotonic() < self._prospect.until else None

    def look(self, seen: Snapshot) -> None:
        self._prospect, self._poll = None, seen.settings.poll
        if self.wanted:
            actions = plan(seen._replace(demand=[*seen.demand, Demand(10**9, 1, 0.0, 1.0)])).actions
            new = [it for it in actions if isinstance(it, Prepare)]
            openings = [Opening(usable(it.seconds), it.size or Size(it.cores), it.nodes) for it in new]
            self._prospect = Prospect(time.monotonic() + 2 * self._poll, self._store.ledger.pilots, openings)

    def take_up(self) -> None:
        """Work has come for the prospect, so plan again at once, though not more than once a poll."""
        if self._prospect and self._prospect.openings and time.monotonic() > self._hurried + self._poll:
            self._hurried = time.monotonic()
            self._hurry()


def _load(store: Store, number: int, size: Size) -> float:
    shape = store.shapes[number]
    return footprint(store, shape).share(size) * weight(store, shape)


def _openings(store: Store, prospect: Prospect | None) -> tuple[list[Opening], Counter[int]]:
    """Shortest first, and the payloads that will take from them, by shape."""
    found, waiting = list(prospect.openings if prospect else ()), Counter[int]()
    running = store.counts[State.RUNNING]
    for pilot in own_pilots(store):
        own = {shape: count for (number, shape), count in running.items() if number == pilot.id}
        if prospect and pilot.id > prospect.last_pilot:
            waiting.update(own)
        elif pilot.takes_work and (left := time_left(pilot)) >= 1:
            size = least(pilot.node_sizes)
            busy = sum(count * _load(store, shape, size) for shape, count in own.items())
            found.append(Opening(left, size, pilot.nodes - busy))
    served = open_to_batch(store)
    for state in UNSTARTED:
        for (_, shape), count in store.counts[state].items():
            waiting[shape] += count * (store.shapes[shape].campaign in served)
    return sorted(found, key=lambda opening: opening.seconds), +waiting


class Experience:
    """What a source has given for openings of each length, as the best guess at what it will give next."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: dict[int, Counter[int]] = {}  # shapes, by the scale of the opening that they came for
        self._unsifted: set[int] = set()  # campaigns whose payloads came for openings that are too short for them

    def note(self, seconds: float, shapes: Counter[int]) -> None:
        if shapes:
            self._last[round(_scale(seconds))] = shapes
        came = (self._store.shapes[number] for number in shapes)
        self._unsifted.update(shape.campaign for shape in came if shape.time > seconds)

    def likely(self, seconds: float) -> Counter[int]:
        return self._last[min(self._last, key=lambda it: abs(it - _scale(seconds)))] if self._last else Counter()

    def comes_regardless(self, shape: Shape) -> bool:
        """Whether asking for an opening that is too short for it may bring more like it."""
        unknown = shape.untimed or not shape.time or shape.campaign in self._unsifted
        return unknown and self._store.campaigns[shape.campaign].remote


def _scale(seconds: float) -> float:
    return math.log2(min(max(seconds, 1), 2**30))


def _longest_within(seconds: float) -> float:
    """The longest `time` that still fits when the store has rounded it up."""
    if seconds == math.inf:
        return seconds
    return next((it for it in range(int(seconds), 0, -1) if coarse(it) <= seconds), 1)


def want(store: Store, prospect: Prospect | None, experience: Experience) -> Want | None:
    """For the longest opening that has room."""
    openings, waiting = _openings(store, prospect)
    spare = [max(opening.nodes, 0.0) for opening in openings]
    for shape, count in waiting.items():
        needed, left = expected(store, store.shapes[shape]).least, float(count)
        places = [index for index, opening in enumerate(openings) if opening.seconds >= needed]
        if experience.comes_regardless(store.shapes[shape]):  # or there would be no end to taking more like it
            places += range(len(openings) - len(places))
        for index in places:
            each = _load(store, shape, openings[index].size)
            taken = min(left, spare[index] / each)
            spare[index], left = spare[index] - taken * each, left - taken
    for seconds, size, _ in reversed(openings):
        nodes = sum(room for room, it in zip(spare, openings, strict=True) if it[:2] == (seconds, size))
        recent = experience.likely(seconds)
        each = (
            sum(count * _load(store, shape, size) for shape, count in recent.items()) / recent.total() if recent else 1
        )
        if count := math.floor(nodes / each + 1e-6):
            count = min(count, GROWTH * max(recent.total(), GROWTH) if recent else GROWTH)
            return Want(count, size, _longest_within(seconds))
    return None
