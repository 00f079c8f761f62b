"""How much work payloads are, and which pilots may take them."""

import math
import time

from gapfit.launcher.planner.limits import usable
from gapfit.workspace.records import Pilot, Shape
from gapfit.workspace.store import Store

HORIZON = 60.0
_LIGHTEST = 0.001


def weight(store: Store, shape: Shape) -> float:
    """How much of its cores' next minute such a payload takes. All of it, until one of its campaign has succeeded."""
    campaign = store.campaigns[shape.campaign]
    if not campaign.succeeded:
        return 1.0
    # The first to finish are the short ones, so a long wait for the next says more than their mean.
    expected = shape.time or max(campaign.seconds / campaign.succeeded, time.time() - campaign.succeeded_at - 1)
    return min(max(expected / HORIZON, _LIGHTEST), 1.0)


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
