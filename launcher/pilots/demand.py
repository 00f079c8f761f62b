"""How much work payloads are, and which pilots may take them."""

import math
import time

from gapfit.launcher.planner.limits import usable
from gapfit.workspace.records import Pilot, Shape
from gapfit.workspace.store import Store

HORIZON = 60.0
_LIGHTEST = 0.001
_SHORTEST_STRETCH = 1.0


def weight(store: Store, shape: Shape) -> float:
    """How much of its cores' next minute such a payload takes. All of it, until one of its campaign has succeeded."""
    campaign = store.campaigns[shape.campaign]
    if not campaign.succeeded:
        return 1.0
    # The first to finish are the short ones, so a long wait for the next says more than their mean.
    expected = shape.time or max(campaign.seconds / campaign.succeeded, time.time() - campaign.succeeded_at - 1)
    return min(max(expected / HORIZON, _LIGHTEST), 1.0)


def needs(store: Store, shape: Shape) -> float:
    """The least time that a pilot must have left, to start such a payload."""
    if not shape.checkpoint:
        return shape.time
    # It should work for as long as it may take to save, unless no pilot is that long. In any case it needs more
    # than its grace, so one that has saved for a deadline is not started again before it.
    stretch = min(shape.grace, shape.time or math.inf)
    if (launcher := store.ledger.launcher) and launcher.reach:
        stretch = min(stretch, (launcher.reach.seconds - shape.grace) / 2)
    return shape.grace + max(stretch, _SHORTEST_STRETCH)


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
        if not (campaign.paused or campaign.id in lent or campaign.reserved_until > time.time())
    }
