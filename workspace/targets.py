"""Which payload writes which address, so that none replaces another's output unnoticed.

One file is checked when it is read. Here it is checked against other campaigns, and what globs and folders turn out
to hold is checked before it is delivered.
"""

import hashlib
from collections.abc import Iterable

from gapfit.payload.errors import InputError
from gapfit.payload.files import Output, canonical, masked, target_of
from gapfit.payload.model import Payload
from gapfit.payload.states import UNFINISHED, State
from gapfit.workspace.records import Row
from gapfit.workspace.store import AMONG, Store, listing


def _targets(outputs: Iterable[Output]) -> dict[str, str]:
    return {_key(target): target for output in outputs if (target := target_of(output))}


def _key(target: str) -> str:
    return hashlib.blake2b(ascii(target).encode(), digest_size=12).hexdigest()


def _claims(store: Store, keys: Iterable[str]) -> list[tuple[str, Row]]:
    found = store.query(f"SELECT target, payload FROM targets WHERE target {AMONG}", listing(keys))
    rows = store.rows_by_id(number for _, number in found)
    return [(key, rows[number]) for key, number in found]


def _add(store: Store, number: int, keys: Iterable[str]) -> None:
    store.query("INSERT OR IGNORE INTO targets SELECT value, ? FROM json_each(?)", number, listing(keys))


def declare(store: Store, number: int, outputs: list[Output]) -> None:
    """Those of a new or changed payload."""
    store.query("DELETE FROM targets WHERE payload=?", number)
    _add(store, number, _targets(outputs))


def refuse_taken(store: Store, campaign: int, batches: Iterable[list[Payload]]) -> None:
    """What another campaign has finished may be replaced, as when a command is run again."""
    others = store.count(UNFINISHED) - store.count(UNFINISHED, campaign=campaign)
    if not (others and store.query("SELECT 1 FROM targets LIMIT 1")):
        return
    for payloads in batches:
        targets = _targets(output for payload in payloads for output in payload.outputs)
        for key, row in _claims(store, targets):
            if row.state in UNFINISHED and (other := store.shapes[row.shape].campaign) != campaign:
                rival = f"payload {row.id} of the campaign {store.campaigns[other].name} has yet to write"
                raise InputError(f"{rival} {masked(targets[key])}: give each its own, or `gapfit kill {row.id}`")


def claim(store: Store, row: Row, urls: Iterable[str]) -> str | None:
    """Take these files' addresses for a payload, or say why it cannot have them."""
    targets = {_key(target): target for target in map(canonical, urls)}
    claims, campaign = _claims(store, targets), store.shapes[row.shape].campaign
    new = targets.keys() - {key for key, other in claims if other.id == row.id}
    for key, other in claims:
        shape = store.shapes[other.shape]
        is_result = other.state == State.FINISHED and shape.campaign == campaign and not shape.removed
        if key in new and (is_result or other.state in UNFINISHED):
            return f"payload {other.id} also writes {masked(targets[key])}: give each its own `url`"
    _add(store, row.id, new)
    return None
