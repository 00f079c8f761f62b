"""Room for a payload that needs several nodes, when it is our own narrow pilots that keep it from them.

Those would go on taking narrow payloads, and be replaced one by one as they end. So enough of them are drained, and
the nodes that come free meanwhile are left free. Nothing that runs is cut short.
"""

import math

from gapfit.launcher.planner.draft import Draft
from gapfit.launcher.planner.limits import usable
from gapfit.launcher.planner.model import Claim, Demand, Drain, Held, Note, Phase
from gapfit.payload.units import plural
from gapfit.workspace.needs import Size

_CLAIM = "gathering"
_CLEAN_UP = 60.0
_ENDING = (Phase.DRAINING, Phase.LEAVING)


def _is_served(draft: Draft, kind: Demand) -> bool:
    """Whether some pilot can hold it. In that one it goes before narrower payloads."""
    return any(
        pilot.phase not in _ENDING
        and kind.width(draft.size_of(pilot)) <= pilot.nodes
        and kind.time <= (pilot.seconds if pilot.phase == Phase.RUNNING else usable(pilot.seconds))
        for pilot in draft.snapshot.pilots
    )


def _drain(draft: Draft, ours: list[Held], short: int, reason: str) -> None:
    """For so many nodes, or else for one place among `max_pilots`."""
    short -= sum(it.nodes for it in ours if it.phase == Phase.DRAINING)
    if not any(it.phase in _ENDING for it in draft.snapshot.pilots):
        short = max(short, 1)
    for pilot in sorted(ours, key=lambda it: it.busy / it.nodes):
        if short > 0 and pilot.phase == Phase.RUNNING and draft.snapshot.may_swap:
            short -= pilot.nodes
            draft.actions.append(Drain(pilot.id, reason))


def _gather(draft: Draft, kind: Demand, size: Size) -> Claim | None:
    limits, width = draft.limits, max(kind.width(size), draft.limits.min_nodes)
    seconds = limits.needed_for(kind.time)
    steps = [step for step in draft.steps if step.cores == size.cores and draft.window(step) >= seconds]
    ours = [it for it in draft.running.values() if it.cores == size.cores and it.seconds >= kind.time]
    short = width - sum(step.nodes for step in steps)
    if short <= 0 and (draft.live < limits.max_pilots or not ours):
        return None
    if short <= sum(it.nodes for it in ours):
        claim = Claim("", draft.now)
        _drain(draft, ours, short, f"a payload needs one pilot of {plural(width, 'node')}")
    else:  # the nodes of a pilot that has just ended are, for a while, neither ours nor free
        claim = draft.snapshot.claims.get(_CLAIM) or Claim("", -math.inf)
        if draft.now - claim.since > _CLEAN_UP + 2 * draft.settings.poll:
            return None
    for step in steps:
        step.nodes = 0
    text = f"narrow pilots are draining, to make room for one of {plural(width, 'node')}"
    draft.notes.append(Note("gathered for a wide payload", text))
    return claim


def gather(draft: Draft) -> dict[str, Claim]:
    limits = draft.limits
    for size in draft.sizes.values() if draft.backlog.groups else ():
        kind = draft.backlog.wide(size, limits.max_nodes, math.inf)
        if kind and not _is_served(draft, kind) and (claim := _gather(draft, kind, size)):
            return {_CLAIM: claim}
    return {}
