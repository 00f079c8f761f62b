"""Which pilots to cancel, trim, submit and prepare.

Others' jobs come first: pilots that stand in their way give it up, and the free steps are cut to what they leave.
Demand is then set against the pilots that remain, and what is left of it gets new ones. In queue mode every node
counts as free.
"""

import math

from gapfit.launcher.planner.draft import ON_NODES, Draft, describe
from gapfit.launcher.planner.gathering import gather
from gapfit.launcher.planner.giving import RESTART, give_way, loss
from gapfit.launcher.planner.growth import grow
from gapfit.launcher.planner.limits import usable
from gapfit.launcher.planner.model import Cancel, Claim, Held, Phase, Plan, Snapshot, Submit, Trim
from gapfit.launcher.planner.room import room
from gapfit.payload.units import format_duration, plural

MANY = 3  # idle nodes for each that stragglers need


def _be_courteous(draft: Draft) -> dict[str, Claim]:
    snapshot, settings, queue = draft.snapshot, draft.settings, draft.snapshot.view.queue
    if not (queue and queue.waiting and settings.backfill and settings.yields):
        return {}
    patience = 30 + settings.yield_grace + 3 * (settings.poll + snapshot.machine.latency)
    ceilings, claims = room(queue, draft.now, snapshot.claims, patience)
    for action in give_way(list(draft.running.values()), queue, ceilings, draft.limits, draft.now):
        draft.actions.append(action)
        pilot = draft.running.pop(action.pilot)
        if isinstance(action, Trim):
            end = pilot.started + action.seconds
            draft.running[pilot.id] = pilot._replace(end=end, seconds=min(pilot.seconds, end - draft.now))
    for ceiling in ceilings[0]:
        draft.clip(ceiling)
    return claims


def _holds_stragglers(draft: Draft, pilot: Held) -> bool:
    """Whether its idle nodes will cost twice what it costs to run its last payloads again on a narrow pilot."""
    now, limits, busy = draft.now, draft.limits, math.ceil(sum(work.nodes for work in pilot.work))
    if not busy or pilot.wide or pilot.nodes - busy < MANY * busy:
        return False
    # An estimate can be far too high, and one that has passed says nothing, so the age so far also counts.
    ages = [(now - work.started, work.time) for work in pilot.work]
    rest = min(max(min(time - age, 10 * age) if age < time else age for age, time in ages), pilot.end - now)
    whole = max(max(age + rest, time) for age, time in ages)
    needed = min((n for n in limits.widths(busy, pilot.nodes) if usable(limits.cap(n)) >= whole), default=pilot.nodes)
    again = loss(pilot._replace(nodes=needed), now) + RESTART
    return pilot.nodes - needed >= MANY * needed and (pilot.nodes - needed) * rest > 2 * again


def _review_running(draft: Draft, pilot: Held) -> None:
    if draft.backlog.fits(size := draft.size_of(pilot), pilot.nodes, pilot.seconds):
        draft.backlog.cover(pilot.nodes - pilot.busy, size, pilot.nodes, pilot.seconds)
    elif _holds_stragglers(draft, pilot):
        del draft.running[pilot.id]
        draft.actions.append(Cancel(pilot.id, f"it holds {plural(pilot.nodes, 'node')} for a few stragglers"))


def _review_queued(draft: Draft, pilot: Held) -> None:
    settings, fits = draft.settings, draft.occupy(pilot.nodes, pilot.cores, pilot.seconds, submitted=True)
    if not draft.backlog.fits(draft.size_of(pilot), pilot.nodes, usable(pilot.seconds)):
        draft.actions.append(Cancel(pilot.id, "no work is left for it"))
    elif settings.backfill and pilot.waited > settings.start_timeout:
        draft.actions.append(Cancel(pilot.id, f"it did not start within {format_duration(settings.start_timeout)}"))
    elif not fits and pilot.waited > 2 * settings.poll + draft.snapshot.machine.latency:
        draft.actions.append(Cancel(pilot.id, "its gap has closed"))
    else:
        draft.expect(pilot.nodes, pilot.cores, pilot.seconds, submitted=True)


def _refit(draft: Draft, pilot: Held) -> None:
    """Staging took time, so take the most of its shape that the gaps still allow, and its widest payload needs."""
    limits, shapes, free, size = draft.limits, [], 0, draft.size_of(pilot)
    wide = draft.backlog.wide(size, pilot.nodes, usable(pilot.seconds))
    for step in draft.steps:
        if step.cores >= pilot.cores:
            free += step.nodes
            nodes = min(free, pilot.nodes, limits.max_nodes)
            seconds = min(draft.window(step), pilot.seconds, limits.cap(nodes))
            allowed = nodes >= limits.min_nodes and seconds >= limits.shortest
            if wide and (nodes < wide.width(size) or usable(seconds) < wide.time):
                continue
            if allowed and draft.backlog.fits(size, nodes, usable(seconds)):
                shapes.append((nodes * seconds, nodes, seconds))
    if not shapes:
        draft.actions.append(Cancel(pilot.id, "its gap closed, or its work went, while it was prepared"))
        return
    _, nodes, seconds = max(shapes)
    reason, least = describe(nodes, seconds), None
    if (nodes, seconds) != (pilot.nodes, pilot.seconds):
        reason += f", shrunk from {describe(pilot.nodes, pilot.seconds)}"
    # Fewer nodes than asked for could fall under a lower cap.
    if limits.blind and not wide and all(limits.cap(width) >= seconds for width in limits.widths(nodes, nodes)):
        first = draft.backlog.first(size, nodes, usable(seconds))
        least = min(limits.needed_for(first.time if first else 0), seconds)
        reason += ", or what the scheduler can give of that"
    draft.actions.append(Submit(pilot.id, nodes, seconds, reason, least))
    draft.occupy(nodes, pilot.cores, seconds)
    draft.expect(nodes, pilot.cores, seconds)


def plan(snapshot: Snapshot) -> Plan:
    draft = Draft(snapshot)
    claims = _be_courteous(draft)
    spacious = [pilot for pilot in draft.running.values() if pilot.busy < pilot.nodes and pilot.phase == Phase.RUNNING]
    for pilot in sorted(spacious, key=lambda pilot: -pilot.seconds):
        _review_running(draft, pilot)
    unstarted = [pilot for pilot in snapshot.pilots if pilot.phase not in ON_NODES]
    for pilot in sorted(unstarted, key=lambda pilot: (-pilot.phase.value, -pilot.seconds)):
        if pilot.phase == Phase.QUEUED:
            _review_queued(draft, pilot)
        elif pilot.phase == Phase.STAGED:
            _refit(draft, pilot)
        elif pilot.phase == Phase.STAGING:
            draft.occupy(pilot.nodes, pilot.cores, pilot.seconds)
            draft.expect(pilot.nodes, pilot.cores, pilot.seconds)
    claims |= gather(draft)
    grow(draft)
    return Plan(draft.actions, draft.notes, claims)
