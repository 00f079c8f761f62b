"""How much work payloads are, and which pilots may take them."""

import math
import time

from gapfit.launcher.planner.estimates import Estimate, estimate, need_of
from gapfit.launcher.planner.limits import usable
from gapfit.launcher.planner.obstacles import affordable, allowed
from gapfit.workspace.needs import Need
from gapfit.workspace.records import Pilot, Shape, Siblings
from gapfit.workspace.store import Store

HORIZON = 60.0
_LIGHTEST = 0.001
_NO_SIBLINGS = Siblings()


def weight(store: Store, shape: Shape) -> float:
    """How much of its cores' next minute such a payload takes. All of it, until one of its campaign has succeeded."""
    campaign = store.campaigns[shape.campaign]
    if not campaign.succeeded:
        return 1.0
    # The first to finish are the short ones, so a long wait for the next says more than their mean.
    guess = max(campaign.seconds / campaign.succeeded, time.time() - campaign.succeeded_at - 1)
    usual = max(shape.time, guess) if shape.untimed else shape.time or guess
    return min(max(usual / HORIZON, _LIGHTEST), 1.0)


def footprint(store: Store, shape: Shape) -> Need:
    return need_of(shape, store.campaigns[shape.campaign].siblings)


def expected(store: Store, shape: Shape, *, guess: bool = True) -> Estimate:
    """Without `guess` it goes by `time` alone: the nodes of a lent pilot are paid for, so it may as well try."""
    reach = store.ledger.launcher.reach if store.ledger.launcher else None
    longest = math.inf
    if reach is not None:
        need = need_of(shape, _NO_SIBLINGS)
        longest = min(allowed(need, reach), affordable(need, reach))
    return estimate(shape, store.campaigns[shape.campaign].siblings if guess else _NO_SIBLINGS, longest)


def needs(store: Store, shape: Shape, pilot: Pilot, left: float) -> float:
    """The least time that this pilot, which has so much left, must have to start such a payload."""
    time, least = expected(store, shape, guess=pilot.campaign is None)
    return least if pilot.gambles and time > left else time


def time_left(pilot: Pilot) -> float:
    """For payloads."""
    if pilot.deadline is not None:
        return pilot.deadline - time.time() - 1
    if pilot.seconds is None or pilot.hosts:
        return math.inf
    return usable(pilot.seconds) if pilot.campaign is None else pilot.seconds


def open_to_batch(store: Store) -> set[int]:
    """The campaigns that the launcher's pilots may run."""
    lent = {pilot.campaign for pilot in store.pilots.values() if pilot.live}
    return {
        campaign.id
        for campaign in store.campaigns.values()
        if not (store.holding or campaign.paused or campaign.id in lent or campaign.reserved_until > time.time())
    }
