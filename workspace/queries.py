"""Status, list and show."""

import msgspec

from gapfit.payload.errors import InputError
from gapfit.payload.files import masked
from gapfit.payload.model import Origin, decode_payload
from gapfit.payload.states import IN_PILOT, State
from gapfit.workspace.lease import Holder, Role
from gapfit.workspace.records import Attempt, PilotState
from gapfit.workspace.requests import (
    CampaignStatus,
    Count,
    Detail,
    LauncherStatus,
    List,
    Listed,
    Overview,
    Show,
    Status,
)
from gapfit.workspace.selection import find_campaign, resolve, tally
from gapfit.workspace.store import AMONG, Store, listing


def launcher_status(store: Store, owner: Holder) -> LauncherStatus:
    if (launcher := store.ledger.launcher) is None or launcher.retired:
        return LauncherStatus("none")
    if launcher.stopped:
        state = "stopped"
    elif launcher.process == owner.process:
        state = "draining" if launcher.draining else "running"
    else:
        state = "dead"
    process = launcher.process
    source = launcher.source if launcher.process == owner.process else []
    return LauncherStatus(state, process.host, process.pid, launcher.surveyed, launcher.gaps, launcher.error, source)


def count_unreported(store: Store) -> int:
    return int(store.query("SELECT count(*) FROM holdings")[0][0])


def status(store: Store, request: Status, owner: Holder) -> Overview:
    chosen = store.campaigns.values() if request.campaign is None else [find_campaign(store, request.campaign)]
    campaigns = {found.id: CampaignStatus(found.name, found.paused, dict.fromkeys(State, 0)) for found in chosen}
    payloads = dict.fromkeys(State, 0)
    for state, counts in store.counts.items():
        for (_, number), count in counts.items():
            if (shape := store.shapes[number]).campaign in campaigns:
                payloads[state] += count
                campaigns[shape.campaign].payloads[state] += 0 if shape.removed else count
    pilots = dict.fromkeys(PilotState, 0) | {PilotState.DONE: store.ledger.pilots - len(store.pilots)}
    for pilot in store.pilots.values():
        pilots[pilot.state] += 1
    launcher, attended = launcher_status(store, owner), owner.role > Role.COMMAND
    spent, prefix = round(store.ledger.spent, 4), store.pilot_name("")
    return Overview(
        payloads, pilots, list(campaigns.values()), launcher, attended, spent, prefix, count_unreported(store)
    )


def count(store: Store, request: Count) -> dict[State, int]:
    counts = dict.fromkeys(State, 0)
    for (state, _), number in tally(store, resolve(store, request.selection)).items():
        counts[state] += number
    return counts


def count_dying(store: Store) -> int:
    return len(store.query(f"SELECT 1 FROM payloads WHERE state {AMONG} AND killed", listing(IN_PILOT)))


def longest_grace(store: Store, pilot: int | None) -> float:
    held = (shape for state in IN_PILOT for holder, shape in store.counts[state] if pilot in (None, holder))
    return max((store.shapes[shape].grace for shape in held), default=0.0)


def list_payloads(store: Store, request: List) -> list[Listed]:
    condition, *parameters = resolve(store, request.selection).sql()
    rows = store.rows(f"id>? AND {condition} ORDER BY id LIMIT ?", request.after, *parameters, request.limit)
    ids = [row.id for row in rows]
    specs = store.specs(ids)
    found = store.query(f"SELECT * FROM attempts WHERE payload {AMONG} ORDER BY payload, number", listing(ids))
    latest = {fields[0]: Attempt(*fields) for fields in found}
    page, ranks = [], dict(zip(latest, store.ranks(list(latest.values())), strict=True))
    for row in rows:
        payload, campaign = decode_payload(specs[row.id][1]), store.campaigns[store.shapes[row.shape].campaign]
        command = payload.command or payload.parts[0].command or ""
        entry = Listed(row.id, payload.name, campaign.name, command, row.state, row.attempt, row.error)
        if last := latest.get(row.id):
            entry.exit_code, entry.host, entry.rank, entry.pilot = last.exit_code, last.host, last.rank, last.pilot
            entry.wall_seconds, entry.cpu_seconds = last.wall_seconds, last.cpu_seconds
            entry.peak_memory_bytes, entry.processes = last.peak_memory_bytes, ranks[row.id]
            entry.sandbox = store.sandbox(last.pilot, row.id, last.number)
        page.append(entry)
    return page


def show(store: Store, request: Show) -> Detail:
    found = list_payloads(store, List(request.selection, limit=2))
    if len(found) != 1:
        raise InputError("that is not one payload: give an id or a name from `gapfit list`")
    number = found[0].id
    origin, spec = store.specs([number])[number]
    folder = msgspec.msgpack.decode(store.origin(origin), type=Origin).folder
    attempts = [Attempt(*row) for row in store.query("SELECT * FROM attempts WHERE payload=? ORDER BY number", number)]
    history = [(attempt, store.sandbox(attempt.pilot, number, attempt.number)) for attempt in attempts]
    payload = decode_payload(spec)
    inputs = [msgspec.structs.replace(it, url=masked(it.url)) for it in payload.inputs]
    outputs = [msgspec.structs.replace(it, url=it.url and masked(it.url)) for it in payload.outputs]
    payload = msgspec.structs.replace(payload, inputs=inputs, outputs=outputs)
    retries = store.rows_by_id([number])[number].retries
    return Detail(found[0], payload, folder, retries, history, store.ranks(attempts))
