"""What the end of an attempt means for its payload and its campaign."""

import math
import os
import time

from gapfit.launcher.pilots.demand import expected, footprint
from gapfit.launcher.planner.estimates import after_cut, learn, learn_peak
from gapfit.payload.model import sandbox_path
from gapfit.payload.states import IN_PILOT, Outcome, State
from gapfit.payload.units import format_duration
from gapfit.pilot.records import Finished, Returned, Started
from gapfit.workspace.moves import forget_checkpoint, release
from gapfit.workspace.records import TRIAL, Attempt, Pilot, Row
from gapfit.workspace.store import Store

# A pilot's death does not say which payload caused it, if any. From its second such death on, a payload runs
# with an eighth of the company that it had, and only the deaths that it then has alone count against it.
SUSPECT_AFTER, THINNING, GUILTY_AFTER = 2, 8, 3


def fail(store: Store, row: Row, error: str | None) -> None:
    row.error, row.killed, row.superseded = error, False, False
    store.move(row, State.FAILED, pilot=0)
    campaign = store.campaigns[store.shapes[row.shape].campaign]
    campaign.failed += 1
    if campaign.failed >= TRIAL and not campaign.succeeded and not campaign.keep_going:
        campaign.paused = True
    store.save(campaign)


def finish(store: Store, row: Row, wall: float) -> None:
    row.error, row.killed = None, False
    store.move(row, State.FINISHED, pilot=0)
    campaign = store.campaigns[store.shapes[row.shape].campaign]
    campaign.succeeded += 1
    campaign.seconds += wall + row.spent
    campaign.succeeded_at = time.time()
    learn(campaign.siblings, wall + row.spent, store.shapes[row.shape].time)
    store.save(campaign)


def _start(store: Store, row: Row) -> None:
    if row.state == State.ASSIGNED:
        row.attempt += 1
        store.move(row, State.RUNNING)


def _keep_sandbox(store: Store, row: Row) -> None:
    """Its command has started, so from now on its sandbox may hold a checkpoint."""
    if store.shapes[row.shape].checkpoint:
        row.resume_in = os.path.relpath(store.sandbox(row.pilot, row.id, row.attempt), store.root)
        store.move(row, row.state)


def _expire(store: Store, pilot: Pilot, row: Row, result: Finished) -> None:
    shape = store.shapes[row.shape]
    wall = max(result.wall, (pilot.deadline or 0) - result.started)  # with its setup and its inputs
    if shape.checkpoint:
        release(store, row)
    elif pilot.longest and max(wall, shape.time) >= pilot.longest and not (pilot.trimmed or pilot.gambles):
        ran = format_duration(wall)
        fail(store, row, f"outlasts the longest pilot allowed: it ran for {ran}. Raise `max_time`, or split the work")
    else:
        release(store, row, after_cut(shape, expected(store, shape), wall, pilot.longest or math.inf))


def _was_ended(pilot: Pilot) -> bool:
    """By its launcher, or for another job."""
    return pilot.given_back or (pilot.cancelled is not None and pilot.campaign is None)


def _give_way(store: Store, pilot: Pilot, row: Row, wall: float) -> None:
    """Its pilot was ended early. That says something about the payload only if it had outlived its estimate."""
    shape = store.shapes[row.shape]
    known = expected(store, shape)
    outlived = wall > known.time and not shape.checkpoint
    release(store, row, after_cut(shape, known, wall, pilot.longest or math.inf) if outlived else None)


def _make_room(store: Store, pilot: Pilot, row: Row, peak: int) -> None:
    """For one that was crowded out: twice what it had or took."""
    shape, sizes = store.shapes[row.shape], pilot.node_sizes
    need, node = footprint(store, shape), max(sizes, key=lambda entry: entry[0].memory or 0)[0]
    learn_peak(store.campaigns[shape.campaign].siblings, peak)
    if shape.room >= (most := need._replace(guess=node.memory or 0).kept(sizes)):
        row.company = 1  # neighbours whose memory is not known fit beside any amount
    had = max(need.memory, need.guess, peak, (node.memory or 0) * need.cores // node.cores)
    room = min(2 ** (2 * had - 1).bit_length(), most)  # rounded up, to make few shapes
    release(store, row, shape._replace(room=max(room, shape.room)))


def _judge(store: Store, pilot: Pilot, row: Row, result: Finished) -> None:
    if not result.resumable or result.outcome == Outcome.FAILED:
        forget_checkpoint(row)
    elif result.outcome != Outcome.SUCCEEDED and row.resume_in:
        row.spent += result.wall
    if result.outcome == Outcome.SUCCEEDED and not row.superseded:
        learn_peak(store.campaigns[store.shapes[row.shape].campaign].siblings, result.peak)
        if row.stages_out:
            row.killed = False  # too late
            store.move(row, State.STAGING_OUT)
        else:
            finish(store, row, result.wall)
    elif result.outcome == Outcome.CUT and _was_ended(pilot) and not (row.killed or row.superseded):
        _give_way(store, pilot, row, result.wall)
    elif row.killed or row.superseded or result.outcome in (Outcome.CUT, Outcome.SAVED, Outcome.KILLED):
        release(store, row)
    elif result.outcome == Outcome.EXPIRED:
        _expire(store, pilot, row, result)
    elif result.outcome == Outcome.CROWDED and row.company != 1:
        _make_room(store, pilot, row, result.peak)
    elif row.retries:
        row.retries -= 1
        release(store, row)
    else:
        fail(store, row, result.error)


def apply(store: Store, pilot: Pilot, events: list[Started | Finished | Returned]) -> None:
    rows = store.rows_by_id(event.id for event in events)
    for event in events:
        row = rows.get(event.id)
        if not (row and row.turn == event.turn and row.pilot == pilot.id):
            continue  # stale
        if isinstance(event, Returned):
            if row.state == State.ASSIGNED:
                release(store, row)
        elif row.state in (State.ASSIGNED, State.RUNNING):
            _start(store, row)
            if event.resumable:
                _keep_sandbox(store, row)
            pilot.worked = True
            where = row.id, row.attempt, pilot.id, pilot.hosts[event.rank], event.rank
            cores = store.shapes[row.shape].cores * store.shapes[row.shape].ranks
            if isinstance(event, Started):
                store.record(Attempt(*where, event.time, cores=cores))
                if event.workers or event.pids:
                    store.record_ranks(row, [pilot.hosts[worker] for worker in event.workers], event.pids, [])
            else:
                if len(event.exits) > 1:
                    store.record_ranks(row, [], [], event.exits)
                usage = round(event.wall, 6), round(event.cpu, 6), event.peak
                told = event.outcome == Outcome.CUT and pilot.cancelled and pilot.campaign is None
                error = f"{event.error}; {pilot.note}" if told else event.error
                store.record(Attempt(*where, event.started, event.outcome, *usage, event.exit_code, error, cores))
                _judge(store, pilot, row, event)


def salvage(store: Store, pilot: Pilot, *, crashed: bool) -> None:
    """Take back all that a pilot which has ended still held."""
    rows = store.held_by(pilot.id, IN_PILOT)
    for row in rows:
        # A payload can end its worker before its start is reported, but not before its sandbox is made.
        made = sandbox_path(store.pilot_folder(pilot.id), row.id, row.attempt + 1)
        if row.state == State.ASSIGNED and os.path.isdir(made):
            _start(store, row)
            store.record(Attempt(row.id, row.attempt, pilot.id))
            pilot.worked = True
    running = [row for row in rows if row.state == State.RUNNING]
    for row in running:
        statement = "UPDATE attempts SET outcome=?, error=? WHERE payload=? AND number=?"
        store.query(statement, Outcome.LOST, "cut short: its pilot was lost", row.id, row.attempt)
        row.crashes += crashed
        row.lone_crashes += crashed and row.company == len(running) == 1
        if crashed and row.crashes >= SUSPECT_AFTER:
            row.company = max(1, len(running) // THINNING)
    for row in rows:
        if row.lone_crashes >= GUILTY_AFTER and not (row.killed or row.superseded):
            deaths = f"{row.crashes} pilots died under it, {row.lone_crashes} of them with nothing else running"
            fail(store, row, f"keeps killing its worker: {deaths}")
        else:
            release(store, row)
