"""Why payloads are not starting. It reads only the store, so it costs the scheduler nothing."""

import time
from collections import Counter

from gapfit.launcher.pilots.demand import footprint
from gapfit.launcher.pilots.service import SILENCE, Pilots
from gapfit.launcher.snapshot import hindrance
from gapfit.payload.states import ACTIVE, UNFINISHED, UNSTARTED, State, any_in
from gapfit.payload.units import format_duration, format_size, plural
from gapfit.workspace.lease import Role
from gapfit.workspace.needs import Need
from gapfit.workspace.owner import Owner
from gapfit.workspace.queries import launcher_status
from gapfit.workspace.records import TRIAL, Launcher, Pilot, PilotState, Reach, Shape
from gapfit.workspace.requests import Explanation, LauncherStatus, Why
from gapfit.workspace.selection import resolve, tally
from gapfit.workspace.store import Store

GIVE_UP_AFTER = 3  # pilots in a row that failed; the launcher goes on trying, ever more slowly
_HELD_ELSEWHERE = (
    "Pilots of a launcher that is gone hold the rest: take it back with `gapfit launcher stop --cancel`, "
    "or run `gapfit launcher start`."
)


def absence(launcher: LauncherStatus) -> str | None:
    if launcher.state == "dead":
        return f"The launcher is dead (it was pid {launcher.pid} on {launcher.host}): run `gapfit launcher start`."
    if launcher.state in ("none", "stopped"):
        return "No launcher is running: start one with `gapfit launcher start`, or use `gapfit run FILE`."
    return None


def _blocker(store: Store, shape: Shape, reach: Reach | None) -> str | None:
    if (campaign := store.campaigns[shape.campaign]).paused:
        cure = "mend the cause, then use `gapfit retry` or --keep-going"
        return f"campaign {campaign.name} is paused, because its first {TRIAL} results all failed: {cure}"
    return hindrance(shape, reach) if reach else None


def _awaited(store: Store, shape: Shape) -> str | None:
    """What it waits for in a pilot, where a free core is not enough."""
    need = footprint(store, shape)
    if need == Need():
        return None
    memory = max(need.memory, need.guess)
    amounts = [plural(need.cores, "core"), need.gpus and plural(need.gpus, "GPU"), memory and format_size(memory)]
    each = " and ".join(amount for amount in amounts if amount)
    nodes = f" on {plural(need.nodes, 'node')}" if need.nodes else ""
    return f"{need.ranks} ranks at once{nodes}, each with {each}" if need.ranks > 1 else f"{each} on one node"


def _about_pilot(store: Store, pilot: Pilot) -> str:
    name = f"Pilot {pilot.id}{f' (job {pilot.job})' if pilot.job else ''}"
    if pilot.state == PilotState.PREPARING:
        staging = store.count([State.STAGING_IN], pilot=pilot.id)
        return f"{name} is being prepared: the inputs of {plural(staging, 'payload')} are being staged."
    if pilot.state == PilotState.QUEUED:
        waited = format_duration(time.time() - (pilot.submitted or 0))
        return f"{name} has been queued for {waited}{f': {pilot.note}' if pilot.note else ''}."
    if not pilot.takes_work:
        return f"{name} is ending."
    running = store.count([State.RUNNING], pilot=pilot.id)
    return f"{name} is running {plural(running, 'payload')} on {plural(pilot.slots, 'core')}."


def _about_launcher(launcher: Launcher) -> list[str]:
    reasons = ["The launcher is draining, and starts no more pilots."] * launcher.draining
    if launcher.error:
        reasons.append(f"The scheduler is not answering: {launcher.error}")
    if launcher.failure:
        reasons.append(f"Pilots are failing, so the launcher is backing off. The last: {launcher.failure}")
    reasons += [f"No further pilot: {note}." for note in launcher.notes]
    return reasons + [f"Note that {remark}." for remark in launcher.remarks]


def why(owner: Owner, pilots: Pilots, request: Why) -> Explanation:
    store, launcher = owner.store, owner.store.ledger.launcher
    match = resolve(store, request.selection)
    counts = tally(store, match)
    absent = absence(launcher_status(store, owner.holder))
    reach = request.reach or (launcher.reach if launcher and launcher.process == owner.holder.process else None)
    states, blocked, awaited = Counter[State](), Counter[str](), Counter[str]()
    for (state, shape), count in counts.items():
        states[state] += count
        # A lent pilot goes by `time` as it stands, even if a cut has set it.
        kind = store.shapes[shape]._replace(cut=False) if request.reach else store.shapes[shape]
        if state == State.READY and (blocker := _blocker(store, kind, reach)):
            blocked[blocker] += count
        elif state == State.ASSIGNED and (room := _awaited(store, kind)):
            awaited[room] += count
    reasons = [f"{plural(count, 'payload')} cannot start: {blocker}." for blocker, count in blocked.items()]
    reasons += [f"Waiting in a pilot for room for {it}: {plural(n, 'payload')}." for it, n in awaited.most_common(3)]
    if pilots.staging and any_in(states, UNFINISHED):
        reasons += pilots.staging.reasons()
    live = [pilot for pilot in store.pilots.values() if pilot.live]
    active, could_start = sum(states[state] for state in ACTIVE), states[State.READY] - blocked.total()
    stuck = bool(states[State.READY]) and not (active or could_start)
    if active or (could_start and request.reach is None):
        # A `run` that owns the workspace feeds lent pilots and moves files, but does not watch the batch system.
        moving = states[State.STAGING_OUT] or store.count([State.STAGING_IN], pilot=0)
        served = owner.holder.role > Role.COMMAND and (moving or any(it.campaign for it in live))
        if absent and not served:
            reasons.append(absent if request.reach is None else _HELD_ELSEWHERE)
            reasons += [f"The last failure: {launcher.failure}"] if launcher and launcher.failure else []
            unheard = [pilot for pilot in live if not pilot.hosts or pilots.silence(pilot) >= SILENCE]
            reasons += [f"Pilot {it.id} was {it.state} when last seen, and may have ended." for it in unheard]
            live = [pilot for pilot in live if pilot not in unheard]
            stuck = not live
        elif launcher and not absent and (could_start or any_in(states, UNSTARTED[1:])):
            reasons += _about_launcher(launcher)
            hopeless = launcher.refused or launcher.clashes or launcher.failures >= GIVE_UP_AFTER
            stuck = not (active or live) and hopeless
        reasons += [_about_pilot(store, pilot) for pilot in live]
        reasons = reasons or ["The launcher will plan at its next poll."]
    if not any_in(states, UNSTARTED):
        summary = ", ".join(f"{count} {state}" for state, count in states.items() if count)
        reasons.insert(0, f"Nothing is waiting to start: {summary or 'nothing was submitted'}.")
    reasons += launcher.source if launcher and not absent else []
    rows = store.rows_by_id(match.ids).values() if match.ids else ()
    return Explanation(reasons + [f"Payload {row.id} is {row.state}: {row.error}" for row in rows if row.error], stuck)
