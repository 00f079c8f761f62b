"""The store, as the planner sees it."""

import time
from collections import Counter

from gapfit.launcher.pilots.demand import open_to_batch, time_left, weight
from gapfit.launcher.planner.limits import obstacle
from gapfit.launcher.planner.model import Demand, Held, Phase
from gapfit.launcher.settings import Settings
from gapfit.payload.states import UNSTARTED, State
from gapfit.workspace.records import Pilot, PilotState, Reach
from gapfit.workspace.store import Store


def own_pilots(store: Store) -> list[Pilot]:
    """The live pilots that are a launcher's, and not lent."""
    return [pilot for pilot in store.pilots.values() if pilot.live and pilot.campaign is None]


def unspent(store: Store, settings: Settings) -> float | None:
    return None if settings.budget_node_hours is None else settings.budget_node_hours - store.ledger.spent


def budget(store: Store, settings: Settings) -> float | None:
    """Node-hours that are neither spent nor promised to a live pilot."""
    if (left := unspent(store, settings)) is None:
        return None
    return max(left - sum(pilot.nodes * (pilot.seconds or 0) for pilot in own_pilots(store)) / 3600, 0.0)


def demand(store: Store, reach: Reach | None) -> list[Demand]:
    """All that has not started and could, whichever pilot holds it for now."""
    campaigns, counts = open_to_batch(store), Counter[int]()
    for state in UNSTARTED:
        for (_, number), count in store.counts[state].items():
            counts[number] += count
    shapes = sorted(((store.shapes[number], count) for number, count in counts.items()), key=lambda it: it[0].rank())
    return [
        Demand(count, shape.cores, shape.time, weight(store, shape))
        for shape, count in shapes
        if shape.campaign in campaigns and not (reach and obstacle(shape.cores, shape.time, reach))
    ]


def is_staged(store: Store, pilot: Pilot) -> bool:
    return pilot.state == PilotState.PREPARING and not store.count([State.STAGING_IN], pilot=pilot.id)


def held(store: Store, pilot: Pilot, *, staged: bool) -> Held:
    """`staged` is whether it was so before the gaps were read."""
    shape = pilot.nodes, pilot.cores
    if not pilot.takes_work:
        return Held(pilot.id, Phase.LEAVING, *shape, 0.0)
    if pilot.state == PilotState.RUNNING:
        running = ((store.shapes[n], count) for (at, n), count in store.counts[State.RUNNING].items() if at == pilot.id)
        busy = sum(count * weight(store, kind) / max(pilot.cores // kind.cores, 1) for kind, count in running)
        return Held(pilot.id, Phase.RUNNING, *shape, time_left(pilot), busy + pilot.nodes - pilot.slots / pilot.cores)
    phase = Phase.QUEUED if pilot.state == PilotState.QUEUED else Phase.STAGED if staged else Phase.STAGING
    return Held(pilot.id, phase, *shape, pilot.seconds or 0.0, waited=time.time() - (pilot.submitted or time.time()))
