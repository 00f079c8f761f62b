"""Simulated payloads. Each takes one node, and they never run out."""

import math
import random
from bisect import bisect_right, insort
from statistics import NormalDist
from typing import NamedTuple

from gapfit.launcher.planner.estimates import Estimate, after_cut, estimate, favoured, learn
from gapfit.launcher.planner.model import Demand
from gapfit.workspace.records import Shape, Siblings, coarse

SEEN = 500  # payloads that are on offer at a time
ENDLESS = 1e9


class Mix(NamedTuple):
    means: list[float]  # the run time of each class; classes are equally likely
    spread: float  # a run lies within this share of its class's mean
    excess: float | None = None  # an estimate is up to this many times its run; None: it is its class's longest run
    checkpoint: bool = False


_LONG = Mix([6300.0], 0.25)
MIXES = {
    "long": _LONG,
    "mixed": Mix([930 * math.exp(0.98 * NormalDist().inv_cdf((n + 0.5) / 16)) for n in range(16)], 0.2, 3),
    "checkpointed": _LONG._replace(checkpoint=True),
}


class Simulated(NamedTuple):
    """A payload. No two have one id, so the true run time never decides their order."""

    time: float  # that a pilot must have left
    cut: bool
    minus_id: int
    shape: Shape
    run: float


class Supply:
    """Stands for the store and the feeder, and follows their rules."""

    def __init__(self, mix: Mix, seed: int, grace: float, longest: float) -> None:
        self._mix = mix
        self._grace = grace if mix.checkpoint else 0.0
        self._longest = longest
        self._random = random.Random(seed).random
        self._siblings = [Siblings() for _ in mix.means]
        self._made = 0
        self._offers: list[Simulated] = []
        for _ in range(SEEN):
            self._make()

    def _estimate(self, shape: Shape) -> Estimate:
        return estimate(shape, self._siblings[shape.campaign], self._longest)

    def _make(self) -> None:
        mix, draw = self._mix, self._random
        campaign = int(draw() * len(mix.means))
        run = mix.means[campaign] * (1 + mix.spread * (2 * draw() - 1))
        time = run * (1 + (mix.excess - 1) * draw()) if mix.excess else mix.means[campaign] * (1 + mix.spread)
        self._made += 1
        self._offer(-self._made, Shape(campaign, 0, 1, coarse(time), grace=self._grace), run)

    def _offer(self, minus_id: int, shape: Shape, run: float) -> None:
        insort(self._offers, Simulated(self._estimate(shape).time, shape.cut, minus_id, shape, run))

    def demand(self) -> list[Demand]:
        """Since there is no end of any kind, the longest that can run and the shortest say all that matters."""
        longest = self._offers[bisect_right(self._offers, (self._longest, math.inf)) - 1]
        return [
            Demand(ENDLESS, 1, self._estimate(it.shape).least, 1.0, 0.0 if self._grace else it.time)
            for it in (longest, self._offers[0])
        ]

    def take(self, left: float, age: float, *, gambles: bool) -> Simulated | None:
        """The longest that is favoured, else the longest that fits, else the shortest, if it may."""
        offers = self._offers
        place = bisect_right(offers, (min(left, favoured(age)), math.inf)) or bisect_right(offers, (left, math.inf))
        if not place and not (gambles and self._estimate(offers[0].shape).least <= left):
            return None
        payload = offers.pop(max(place - 1, 0))
        if len(offers) < SEEN:
            self._make()
        return payload

    def succeed(self, payload: Simulated) -> None:
        learn(self._siblings[payload.shape.campaign], payload.run, payload.shape.time)

    def give_back(self, payload: Simulated, ran: float, kept: float, *, expired: bool) -> None:
        shape, known = payload.shape, self._estimate(payload.shape)
        if not shape.checkpoint and (expired or ran > known.time):
            shape = after_cut(shape, known, ran, self._longest)
        self._offer(payload.minus_id, shape, payload.run - kept)
