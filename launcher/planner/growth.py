"""New pilots: how many may be made, on which step, and how wide.

Steps are filled longest first, because the scheduler may give a short pilot the nodes that a long one needed. Each
pilot takes about a third of what is left of its step. So a few pilots fill it, and whatever number of nodes is later
asked for can be given back with few to spare. Payloads that need several nodes get their pilots first, on the
longest step that has enough, and no narrower than they are.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gapfit.launcher.planner.draft import Draft, describe
from gapfit.launcher.planner.giving import loss
from gapfit.launcher.planner.limits import usable
from gapfit.launcher.planner.model import Cancel, Demand, Note, Prepare, Step
from gapfit.launcher.settings import FEW_QUEUED
from gapfit.payload.units import format_duration, plural
from gapfit.workspace.needs import Size

SHARE = 0.35
FINEST = 0.01  # of the machine
HIGH_STAKE = 600.0  # only for payloads that lose this much by a cut is a pilot of one node worth a job
QUEUE_NODES = 4  # in queue mode nothing is given back, so pilots are not cut finer than this
HORIZON = 1800.0  # for how long a gap is counted on, when two are compared
_AT_MAX_PILOTS = "at max_pilots"


class _Shape(NamedTuple):
    nodes: int
    seconds: float
    wide: Demand | None = None  # the payloads of several nodes for which it is made

    @property
    def worth(self) -> float:
        return self.nodes * min(self.seconds, HORIZON)


def _allowances(draft: Draft) -> Iterator[tuple[int, str, int, str]]:
    """For each cap: how many more pilots it allows, its name, and what it counts."""
    snapshot, settings, view = draft.snapshot, draft.settings, draft.snapshot.view
    yield draft.limits.max_pilots - draft.live, "max_pilots", draft.live, "alive"
    if settings.max_queued:
        queued = draft.unstarted + view.own_waiting
        yield settings.max_queued - queued, "max_queued", queued, "of yours waiting to start"
    else:
        yield FEW_QUEUED - draft.unstarted, "max_queued", draft.unstarted, "waiting to start"
    made = snapshot.submitted + draft.unsubmitted
    yield settings.max_submissions - made, "max_submissions", made, "submitted in the last hour"
    if snapshot.staging_out >= settings.max_staging_out:
        yield 0, "max_staging_out", snapshot.staging_out, "staging out"
    if most := snapshot.machine.max_jobs:
        jobs = draft.live + view.own_waiting + view.own_running
        yield most - jobs, "", jobs, "of yours in the batch system"


def _cap_reached(draft: Draft) -> Note | None:
    for left, name, count, what in _allowances(draft):
        if left <= 0:
            text = f"{plural(count, 'job')} {what}, which is as many as {f'`{name}`' if name else 'the site'} allows"
            return Note(f"at {name or 'the cap on your jobs'}", text)
    return None


def _length(draft: Draft, size: Size, widest: int, window: float) -> float:
    """The whole window, unless that leaves no budget for the other free nodes that have work."""
    if draft.budget == math.inf:
        return window
    limits = draft.limits
    nodes = draft.backlog.nodes_for(size, widest, limits.longest, sum(step.nodes for step in draft.steps))
    affordable = usable(min(window, limits.round_down(draft.budget / limits.min_nodes)))
    first = draft.backlog.wide(size, widest, affordable) or draft.backlog.first(size, widest, affordable)
    share = limits.round_down(draft.budget / max(nodes, limits.min_nodes))
    return min(window, max(share, limits.needed_for(first.time if first else 0)))


def _width(draft: Draft, wanted: int, stake: float, places: int) -> int:
    machine, limits = sum(size.nodes for size in draft.snapshot.machine.sizes), draft.limits
    if draft.settings.backfill:
        usual = max(wanted * SHARE, machine * FINEST, 1 if stake >= HIGH_STAKE else 2)
    else:
        usual = max(machine / limits.max_pilots, QUEUE_NODES)
    return min(wanted, math.ceil(max(usual, wanted / places)))


def _shape(draft: Draft, step: Step, places: int) -> _Shape | Note | None:
    """The first of so many pilots for this step's nodes, and for longer ones that are still free."""
    limits, backlog, cores, window = draft.limits, draft.backlog, step.cores, draft.window(step)
    free = sum(other.nodes for other in draft.steps if other.cores == cores and draft.window(other) >= window)
    if window < limits.shortest or free < limits.min_nodes:
        return None
    size, widest = draft.size(cores), min(free, limits.max_nodes)
    if not (first := backlog.first(size, widest, usable(window))):
        return None
    length = _length(draft, size, widest, window)
    most = int(min(widest, draft.budget / length))
    wanted = backlog.nodes_for(size, most, usable(length), free)
    if not wanted or most < limits.min_nodes:
        return Note("the budget", "the rest of the budget is set aside for live pilots, or is too small for another")
    width = _width(draft, wanted, first.stake, places)
    if wide := backlog.wide(size, most, usable(length)):
        least = wide.width(size)
        for nodes in limits.widths(max(width // least, 1) * least, most):
            seconds = min(length, limits.cap(nodes))
            if nodes >= least and seconds >= limits.shortest and usable(seconds) >= wide.time:
                return _Shape(nodes, seconds, wide)
    shapes = [
        _Shape(nodes, seconds)
        for nodes in limits.widths(width, most)
        if (seconds := min(length, limits.cap(nodes))) >= limits.shortest
        and backlog.first(size, nodes, usable(seconds))
    ]
    cause = f"`limits` gives no pilot of up to {plural(most, 'node')} the time that the payloads need"
    return shapes[0] if shapes else Note("the site's time caps", cause)


def _widest(draft: Draft) -> list[tuple[Step, _Shape]]:
    """Each step that can have a pilot, with the most that one pilot could make of it."""
    found = []
    for step in draft.steps:
        shape = _shape(draft, step, 1) if step.nodes else None
        if isinstance(shape, _Shape):
            found.append((step, shape))
        elif shape and shape not in draft.notes:
            draft.notes.append(shape)
    return found


def _add_pilot(draft: Draft, open_steps: list[tuple[Step, _Shape]]) -> None:
    """Places are kept for the shorter steps. When there are too few, the step that is worth most gets the next."""
    if wide := [entry for entry in open_steps if entry[1].wide]:
        open_steps = [min(wide, key=lambda entry: [*draft.backlog.groups, None].index(entry[1].wide))]
    (step, shape), *later = open_steps
    kept = sum(math.ceil(min(it.nodes, widest.nodes * 2) / draft.limits.max_nodes) for it, widest in later)
    if (places := draft.limits.max_pilots - draft.live - kept) < 1:
        step, shape = max(open_steps, key=lambda entry: entry[1].worth)
    elif isinstance(narrower := _shape(draft, step, places), _Shape):
        shape = narrower
    draft.budget -= shape.nodes * shape.seconds
    draft.occupy(shape.nodes, step.cores, draft.window(step))
    draft.expect(shape.nodes, step.cores, shape.seconds)
    draft.live += 1
    draft.actions.append(Prepare(shape.nodes, step.cores, shape.seconds, describe(*shape[:2]), draft.size(step.cores)))


def _make_room(draft: Draft) -> None:
    """The number of pilots must not keep a large gap empty, so small ones that lose little make way for it."""
    if draft.actions or draft.unstarted or len(draft.running) < draft.live or not draft.settings.backfill:
        return
    if draft.live > draft.limits.max_pilots or not draft.snapshot.may_swap:
        return  # the pilot that ended would not be replaced
    if any(left <= 0 for left, name, _, _ in _allowances(draft) if name != "max_pilots"):
        return
    costs = sorted((it.nodes * HORIZON + 2 * loss(it, draft.now), it.id) for it in draft.running.values())
    for cost, number in costs:
        step, shape = max(_widest(draft), key=lambda entry: entry[1].worth, default=(None, _Shape(0, 0)))
        if step is None or shape.worth <= cost:
            return
        draft.occupy(shape.nodes, step.cores, draft.window(step))
        draft.backlog.cover(shape.nodes, draft.size(step.cores), shape.nodes, usable(shape.seconds))
        draft.actions.append(Cancel(number, f"`max_pilots` leaves no other place for {describe(*shape[:2])}"))


def _why_not(draft: Draft) -> Note:
    limits, free = draft.limits, [step for step in draft.steps if step.nodes]
    longest = max(map(draft.window, free), default=0)
    if draft.promised and not free:
        return Note("left for a waiting job", "the free nodes are left for a waiting job")
    if not free:
        return Note("a pilot was about to start", "no more nodes are free")
    if longest < limits.shortest:
        gap, least = format_duration(max(longest, 0)), format_duration(limits.shortest)
        return Note("shorter than min_time", f"the longest free gap allows a pilot of {gap}, and `min_time` is {least}")
    if sum(step.nodes for step in free) < limits.min_nodes:
        return Note("fewer than min_nodes", f"fewer nodes are free than `min_nodes`, which is {limits.min_nodes}")
    size = draft.size(max(step.cores for step in free))
    if wide := draft.backlog.wide(size, limits.max_nodes, usable(longest)):
        waits = f"a payload waits for {plural(wide.width(size), 'node')} that are free together, and for long enough"
        return Note("too narrow for the payloads", waits)
    if limits.min_nodes > 1 and any(
        draft.backlog.first(size, limits.max_nodes, usable(draft.window(it))) for it in free
    ):
        text = f"fewer nodes are free for long enough than `min_nodes`, which is {limits.min_nodes}"
        return Note("fewer than min_nodes", text)
    gives = format_duration(usable(longest))
    return Note("too short for the payloads", f"what waits fits no free gap: the longest gives payloads {gives}")


def grow(draft: Draft) -> None:
    if not draft.backlog:
        return
    while not (cap := _cap_reached(draft)) and (open_steps := _widest(draft)):
        _add_pilot(draft, open_steps)
    if not draft.backlog:
        draft.notes.clear()
    elif cap and _widest(draft):
        draft.notes.insert(0, cap)
        if cap.cause == _AT_MAX_PILOTS:
            _make_room(draft)
    elif not draft.notes:
        draft.notes.append(_why_not(draft))
