"""The store, as the planner sees it."""

import time
from collections import Counter, defaultdict

from msgspec.structs import replace

from gapfit.launcher.pilots.demand import expected, footprint, open_to_batch, time_left, weight
from gapfit.launcher.pilots.service import STOP_MARGIN
from gapfit.launcher.planner.estimates import estimate, need_of
from gapfit.launcher.planner.model import Demand, Held, Phase, Work
from gapfit.launcher.planner.obstacles import allowed, obstacle
from gapfit.launcher.settings import Settings
from gapfit.payload.states import UNSTARTED, State
from gapfit.workspace.needs import Need, least
from gapfit.workspace.records import Pilot, PilotState, Reach, Shape, Siblings
from gapfit.workspace.store import Store

_RUNNING = """
SELECT p.pilot, p.shape, count(*), avg(a.started)
FROM payloads p LEFT JOIN attempts a ON a.payload=p.id AND a.number=p.attempt WHERE p.state=? GROUP BY 1, 2
"""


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


def hindrance(shape: Shape, reach: Reach) -> str | None:
    """Why no pilot can ever run such a payload. What its siblings took is only a guess, and never the cause."""
    need = need_of(shape, Siblings())
    time = estimate(shape, Siblings(), allowed(need, reach)).time
    return obstacle(need, time, reach, "grace" if shape.checkpoint else "time")


def demand(store: Store, reach: Reach | None, *, gambles: bool = False) -> list[Demand]:
    """All that has not started and could, whichever pilot holds it for now."""
    campaigns, counts, kinds = open_to_batch(store), Counter[int](), []
    for state in UNSTARTED:
        for (pilot, number), count in store.counts[state].items():
            if pilot or state != State.STAGING_IN:  # else it was set aside, and its inputs may be long in coming
                counts[number] += count
    for number in sorted(counts, key=lambda number: store.shapes[number].rank()):
        if (shape := store.shapes[number]).campaign in campaigns and not (reach and hindrance(shape, reach)):
            known, need = expected(store, shape), footprint(store, shape)
            time, stake = known.least if gambles else known.time, 0.0 if shape.checkpoint else known.time
            more = None if need == Need(shape.cores) else need
            kinds.append(Demand(counts[number], shape.cores, time, weight(store, shape), stake, more, shape.priority))
    return kinds


def idle_cause(store: Store, reach: Reach, *, growing: bool) -> str:
    """Why nodes are idle when the planner found nothing in its way."""
    if growing or any(pilot.state != PilotState.RUNNING for pilot in own_pilots(store)):
        return "a pilot was about to start"
    if demand(store, reach):
        return "the running pilots were enough"
    if demand(store, replace(reach, budget=None)):
        return "the budget"
    if demand(store, None):
        return "no pilot could hold the payloads"
    waiting = (store.shapes[number].campaign for _, number in store.counts[State.READY])
    return "a campaign was paused" if any(store.campaigns[it].paused for it in waiting) else "no payload was waiting"


def is_staged(store: Store, pilot: Pilot) -> bool:
    return pilot.state == PilotState.PREPARING and not store.count([State.STAGING_IN], pilot=pilot.id)


def is_saving(pilot: Pilot, settings: Settings) -> bool:
    """It was told to end, but its checkpoints may take longer than a waiting job would allow them."""
    return bool(pilot.hosts) and (pilot.gone_by or 0) > time.time() + settings.yield_grace + STOP_MARGIN


def held(store: Store, staged: set[int], settings: Settings) -> list[Held]:
    """`staged` are those that were so before the gaps were read."""
    running = defaultdict(list)
    for pilot, number, count, started in store.query(_RUNNING, State.RUNNING):
        running[pilot].append((store.shapes[number], count, started or time.time()))
    return [
        _held(store, pilot, running[pilot.id], staged=pilot.id in staged)
        if pilot.cancelled is None or is_saving(pilot, settings)
        else Held(pilot.id, Phase.LEAVING, pilot.nodes, pilot.cores, 0.0)
        for pilot in own_pilots(store)
    ]


def _held(store: Store, pilot: Pilot, running: list[tuple[Shape, int, float]], *, staged: bool) -> Held:
    now, size, limit = time.time(), (pilot.nodes, pilot.cores), pilot.seconds or 0.0
    if pilot.state != PilotState.RUNNING:
        phase = Phase.QUEUED if pilot.state == PilotState.QUEUED else Phase.STAGED if staged else Phase.STAGING
        return Held(pilot.id, phase, *size, limit, waited=now - (pilot.submitted or now))
    work, busy, wide = [], pilot.nodes - pilot.slots / pilot.cores, False
    node = least(pilot.node_sizes)._replace(cores=pilot.cores)
    for shape, count, started in running:
        need = footprint(store, shape)
        nodes, wide = count * need.share(node), wide or need.width(node) > 1
        work.append(Work(nodes, started, expected(store, shape._replace(grace=0.0)).time, shape.checkpoint))
        busy += nodes * weight(store, shape)
    phase, start = Phase.RUNNING if pilot.takes_work else Phase.DRAINING, pilot.started or now
    return Held(pilot.id, phase, *size, time_left(pilot), busy, 0.0, start, start + limit, work, node, wide)
