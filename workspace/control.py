"""Signal, kill and retry."""

import msgspec

from gapfit.payload.errors import InputError
from gapfit.payload.model import decode_payload
from gapfit.payload.states import UNFINISHED, UNSTARTED, State
from gapfit.workspace import moves
from gapfit.workspace.requests import Changed, Kill, Retry, Signal
from gapfit.workspace.selection import Match, resolve, tally
from gapfit.workspace.store import Order, Store


def _narrow(store: Store, match: Match, states: set[State]) -> tuple[Match, Changed]:
    """The part of a match that an operation applies to, and the size of both parts."""
    counts = Changed()
    for (state, _), count in tally(store, match).items():
        counts.changed += count * (state in states)
        counts.left_alone += count * (state not in states)
    return match._replace(states=[state for state in match.states if state in states]), counts


def signal(store: Store, request: Signal) -> Changed:
    match, counts = _narrow(store, resolve(store, request.selection), {State.RUNNING})
    for page in store.pages(*match.sql()):
        store.orders += [Order("signal", row.pilot, row.id, request.number) for row in page]
    return counts


def kill(store: Store, request: Kill) -> Changed:
    match, counts = _narrow(store, resolve(store, request.selection), set(UNFINISHED))
    for page in store.pages(*match.sql()):
        for row in page:
            row.killed = True
            moves.interrupt(store, row)
    return counts


def retry(store: Store, request: Retry) -> Changed:
    selection, changes = request.selection, request.changes_to
    match = resolve(store, msgspec.structs.replace(selection, current=True))
    remote = {number for number, shape in store.shapes.items() if store.campaigns[shape.campaign].remote}
    if (named := {shape for _, shape in tally(store, match)}) and (named <= remote or (match.ids and named & remote)):
        raise InputError("payloads from a source cannot be retried here, since it has their results: retry them there")
    match = match._replace(shapes=match.shapes - remote)
    states = {State.FAILED, State.CANCELLED} if selection.targets or selection.states else {State.FAILED}
    if State.FINISHED in selection.states:  # never by accident
        states.add(State.FINISHED)
    if changes and (selection.targets or selection.states):
        states.update(UNSTARTED)  # such as those that wait because they fit no pilot
    for number in {store.shapes[shape].campaign for _, shape in tally(store, match)}:
        if (campaign := store.campaigns[number]).paused:
            campaign.paused, campaign.keep_going = False, True
            store.save(campaign)
    match, counts = _narrow(store, match, states)
    for page in store.pages(*match.sql()):
        specs, respecified = store.specs(row.id for row in page), []
        for row in page:
            origin, spec = specs[row.id]
            payload = msgspec.structs.replace(decode_payload(spec), **changes)
            if changes:
                respecified.append((origin, msgspec.msgpack.encode(payload), row.id))
            shape = moves.adopt(row, payload, store.shapes[row.shape].campaign)
            if row.state in UNSTARTED:
                store.move(row, row.state, shape=shape)
                moves.interrupt(store, row)
            else:
                moves.revive(store, row, shape)
        store.respecify(respecified)
    moves.clear_failures(store)
    return counts
