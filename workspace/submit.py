"""Queue a campaign, or bring one that exists in line with its file."""

import hashlib
import itertools
import os
import time
import zlib
from collections import Counter
from collections.abc import Iterable

import msgspec

from gapfit.payload.environment import current_origin
from gapfit.payload.errors import InputError
from gapfit.payload.model import Origin, Payload, decode_payload
from gapfit.payload.states import UNFINISHED, UNSTARTED, State
from gapfit.payload.text import STDIN
from gapfit.workspace import moves, targets
from gapfit.workspace.records import Campaign, Row
from gapfit.workspace.requests import Submit, Submitted
from gapfit.workspace.selection import name_key
from gapfit.workspace.store import AMONG, Order, Store, listing

RESERVATION = 30.0
_BATCH = 2000
_encode = msgspec.msgpack.Encoder(order="deterministic").encode
_decode_batch = msgspec.msgpack.Decoder(list[Payload]).decode


def submission(payloads: Iterable[Payload], path: str, name: str | None) -> Submit:
    """The request for a whole file, packed small. An error in the file is raised here, before anything is sent."""
    batches, remaining = [], iter(payloads)
    while batch := list(itertools.islice(remaining, _BATCH)):
        batches.append(zlib.compress(_encode(batch), 1))
    if name is None and (path == STDIN or not os.path.isfile(path)):
        # A pipe has no path. Known by its content, the same list resumes and another one cancels nothing.
        name = "stdin-" + hashlib.sha256(b"".join(batches)).hexdigest()[:8]
    return Submit(name or os.path.realpath(path), name or os.path.basename(path), current_origin(), batches)


def _unpack(batch: bytes) -> list[Payload]:
    return _decode_batch(zlib.decompress(batch))


def _new_campaign(store: Store, wanted: str, key: str) -> Campaign:
    taken = {campaign.name for campaign in store.campaigns.values()}
    names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
    return Campaign(len(store.campaigns) + 1, next(name for name in names if name not in taken), key)


def _campaign(store: Store, request: Submit) -> Campaign:
    known = next((found for found in store.campaigns.values() if request.key in (found.key, found.name)), None)
    if known and known.remote:
        raise InputError(f"the campaign {known.name} holds payloads from the launcher's source: choose another --name")
    return known or _new_campaign(store, request.name, request.key)


def remote_campaign(store: Store, name: str) -> Campaign:
    """It never pauses, since only its source could mend it."""
    if not (campaign := next((it for it in store.campaigns.values() if it.remote and it.key == name), None)):
        store.save(campaign := msgspec.structs.replace(_new_campaign(store, name, name), remote=True, keep_going=True))
    return campaign


def origin_id(store: Store, origin: Origin) -> int:
    body = msgspec.msgpack.encode(origin)
    store.query("INSERT OR IGNORE INTO origins (body) VALUES (?)", body)
    return int(store.query("SELECT id FROM origins WHERE body=?", body)[0][0])


def _last_id(store: Store) -> int:
    return int(store.query("SELECT coalesce(max(id), 0) FROM payloads")[0][0])


def append(store: Store, campaign: int, origin: int, payloads: dict[bytes, Payload]) -> list[Row]:
    """Add these, by their keys, as ready."""
    added, specs = [], []
    for number, (key, payload) in enumerate(payloads.items(), _last_id(store) + 1):
        row = Row(number, State.READY, 0, 0)
        row.shape = store.shape_id(moves.adopt(row, payload, campaign))
        added.append(row)
        if row.stages_out:
            targets.declare(store, number, payload.outputs)
        specs.append((number, campaign, key, origin, _encode(payload)))
    store.add(added, specs)
    return added


class _Merge:
    def __init__(self, store: Store, request: Submit) -> None:
        self.store = store
        self.campaign = _campaign(store, request)
        self.counts = Submitted(self.campaign.name)
        self.resumes = self.campaign.id in store.campaigns
        self.origin, self.last_old = origin_id(store, request.origin), _last_id(store)
        self.present = bytearray(self.last_old + 1 if self.resumes else 0)  # by id: is it still in the file?
        self.occurrences: Counter[bytes] = Counter()

    def key(self, payload: Payload) -> bytes:
        if payload.name is not None:
            return name_key(payload.name)
        digest = hashlib.blake2b(_encode(payload.content()), digest_size=16).digest()
        self.occurrences[digest] += 1
        return b"#%b%d" % (digest, self.occurrences[digest])

    def take(self, payloads: list[Payload]) -> None:
        fresh = {self.key(payload): payload for payload in payloads}
        if self.resumes:
            marks = ",".join("?" * len(fresh))
            statement = f"SELECT id, key, spec FROM specs WHERE campaign=? AND key IN ({marks})"
            known = self.store.query(statement, self.campaign.id, *fresh)
            rows = self.store.rows_by_id(number for number, _, _ in known)
            respecified = []
            for number, key, spec in known:
                self.present[number] = True
                if self.renew(rows[number], decode_payload(spec), payload := fresh.pop(key)):
                    respecified.append((self.origin, _encode(payload), number))
            self.store.respecify(respecified)
        self.counts.new += len(append(self.store, self.campaign.id, self.origin, fresh))

    def renew(self, row: Row, old: Payload, new: Payload) -> bool:
        """Whether it will run under the new fields."""
        store, changed = self.store, old.content() != new.content()
        if row.state == State.FINISHED and not changed:
            self.counts.kept += 1
            if store.shapes[row.shape].removed:
                store.move(row, row.state, shape=store.shapes[row.shape]._replace(removed=False))
            return False
        if changed and (old.outputs or new.outputs):
            targets.declare(store, row.id, new.outputs)
        self.counts.changed += changed
        self.counts.again += not changed
        shape = moves.adopt(row, new, self.campaign.id)
        if row.state in UNFINISHED:
            store.move(row, row.state, shape=shape)
            if changed:
                row.superseded = True
                moves.interrupt(store, row)
        else:
            row.undelivered = row.undelivered and not changed
            moves.revive(store, row, shape)
        return True

    def remove_the_rest(self) -> None:
        store = self.store
        shapes = [n for n, shape in store.shapes.items() if shape.campaign == self.campaign.id and not shape.removed]
        for page in store.pages(f"id<=? AND +shape {AMONG}", self.last_old, listing(shapes)):
            for row in page:
                if not self.present[row.id]:
                    self.counts.cancelled += row.state in UNSTARTED
                    store.move(row, row.state, shape=store.shapes[row.shape]._replace(removed=True))
                    if row.state == State.ASSIGNED:
                        store.orders.append(Order("recall", row.pilot, row.id))
                    elif row.state in UNSTARTED:
                        moves.release(store, row)


def submit(store: Store, request: Submit) -> Submitted:
    targets.refuse_taken(store, _campaign(store, request).id, map(_unpack, request.batches))
    merge = _Merge(store, request)
    for batch in request.batches:
        merge.take(_unpack(batch))
    if merge.resumes:
        merge.remove_the_rest()
    campaign, counts = merge.campaign, merge.counts
    if counts.new or counts.changed:
        campaign.keep_going = False
        if not counts.kept:  # what succeeded before says nothing about these
            campaign.succeeded, campaign.seconds, campaign.siblings.peak = 0, 0.0, 0
    campaign.keep_going |= request.keep_going
    campaign.paused, campaign.failed = False, 0
    campaign.reserved_until = time.time() + RESERVATION if request.reserve else 0.0
    store.save(campaign)
    moves.clear_failures(store)
    return counts
