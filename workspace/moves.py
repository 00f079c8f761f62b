"""Moves that several operations share."""

from gapfit.payload.model import Payload
from gapfit.payload.states import State
from gapfit.workspace.records import Row, Shape, coarse
from gapfit.workspace.store import Order, Store


def forget_checkpoint(row: Row) -> None:
    """Its next attempt starts from nothing, in a new sandbox."""
    row.resume_in, row.spent = None, 0.0


def adopt(row: Row, payload: Payload, campaign: int) -> Shape:
    """Give a row a fresh start under this payload's fields. Returns the shape to move it to."""
    row.stages_in = bool(payload.inputs)
    row.stages_out = any(output.url for output in payload.outputs)
    row.retries, row.killed, row.error = payload.retries, False, None
    row.crashes = row.lone_crashes = row.company = 0
    if not payload.checkpoint:
        forget_checkpoint(row)
    grace = coarse(payload.checkpoint.grace) if payload.checkpoint else 0.0
    hosts = len({host for part in payload.parts for host in part.hosts if host}) if payload.parts else 0
    return Shape(
        campaign,
        payload.priority,
        payload.cores,
        coarse(payload.time),
        grace=grace,
        gpus=payload.gpus,
        memory=payload.memory,
        ranks=payload.ranks,
        nodes=payload.nodes,
        hosts=hosts,
    )


def release(store: Store, row: Row, shape: Shape | None = None) -> None:
    """Take a payload from its pilot without a result. It runs again unless it is no longer wanted."""
    state = State.READY
    if row.killed:
        state, row.error = State.CANCELLED, "killed on request"
    elif store.shapes[row.shape].removed:
        state, row.error = State.CANCELLED, "no longer in its campaign's file"
    if row.superseded:
        forget_checkpoint(row)
    row.killed = row.superseded = False
    store.move(row, state, pilot=0, shape=shape)


def interrupt(store: Store, row: Row) -> None:
    """End what a killed or superseded payload is doing. One that a pilot knows of is released when that answers."""
    if row.state in (State.READY, State.STAGING_IN, State.STAGING_OUT):
        row.undelivered = row.state == State.STAGING_OUT and row.killed
        release(store, row)
        return
    store.move(row, row.state)
    store.orders.append(Order("kill", row.pilot, row.id))


def revive(store: Store, row: Row, shape: Shape) -> None:
    """Give an ended payload another go, or only its stage-out if that is all that failed."""
    state = State.STAGING_OUT if row.undelivered else State.READY
    row.undelivered = False
    forget_checkpoint(row)
    store.move(row, state, shape=shape)


def clear_failures(store: Store) -> None:
    """A user who submits or retries may have mended the cause, so the launcher need not sit out its back-off."""
    if launcher := store.ledger.launcher:
        launcher.failures, launcher.failure, launcher.refused = 0, None, False
