"""All state of a workspace, for its owner alone. Changes gather in one transaction until `commit`.

Counts by state, pilot and shape are kept in step with every move, so that nothing which runs often has to read
payloads to know how many there are.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import astuple

from gapfit.payload.model import sandbox_path
from gapfit.payload.states import MOVES, State
from gapfit.workspace.database import Database
from gapfit.workspace.records import Attempt, Campaign, Ledger, Pilot, PilotState, Rank, Row, Shape

PAGE = 5000
EXACT_SIZES = 16  # of `memory` in one campaign; further ones are put in bands
_COLUMNS = Row.__struct_fields__
_UPDATE = f"UPDATE payloads SET {', '.join(f'{name}=?{n}' for n, name in enumerate(_COLUMNS[1:], 2))} WHERE id=?1"
_INSERT = f"INSERT INTO payloads VALUES ({','.join('?' * len(_COLUMNS))})"
_RECORD = f"INSERT OR REPLACE INTO attempts VALUES ({','.join('?' * len(Attempt.__struct_fields__))})"
_RANKS = """
INSERT INTO ranks VALUES (?1,?2,?3,?4,?5) ON CONFLICT (payload, attempt)
DO UPDATE SET hosts=coalesce(?3, hosts), pids=coalesce(?4, pids), exits=coalesce(?5, exits)
"""
_STATES = {state.value: state for state in State}
AMONG = "IN (SELECT value FROM json_each(?))"


def listing(values: Iterable[int | str | None]) -> str:
    """The parameter for AMONG, which has no limit on its length."""
    return msgspec.json.encode(list(values)).decode()


class Order(NamedTuple):
    """Something that an operation wants of a pilot."""

    kind: Literal["recall", "kill", "signal"]
    pilot: int
    payload: int
    signal: int = 0


class Store:
    def __init__(self, root: Path, database: Database) -> None:
        self.root = root
        self.orders: list[Order] = []
        self.changes = 0  # goes up with each move, so that services can skip a step in which nothing happened
        self.holding = False  # no payload is given out, since a credential is bad
        self.expecting = False  # a source may be about to give more, so an idle pilot stays
        self._database = database
        self._sql = sql = database.connection
        self._moved: dict[int, Row] = {}
        self._attempts: list[Attempt] = []
        self._recounted: set[tuple[State, int, int]] = set()
        self._edited: dict[tuple[type, int], Campaign | Pilot] = {}
        self._saved = saved = (sql.execute("SELECT body FROM ledger").fetchone() or [None])[0]
        self.ledger = msgspec.json.decode(saved, type=Ledger) if saved else Ledger(os.urandom(3).hex())
        campaigns = (msgspec.json.decode(body, type=Campaign) for (body,) in sql.execute("SELECT body FROM campaigns"))
        self.campaigns = {campaign.id: campaign for campaign in campaigns}
        bodies = sql.execute("SELECT body FROM pilots WHERE NOT done")
        self.pilots = {pilot.id: pilot for pilot in (msgspec.json.decode(body, type=Pilot) for (body,) in bodies)}
        self.shapes = {number: Shape(*fields) for number, *fields in sql.execute("SELECT * FROM shapes")}
        self._shape_ids = {shape: number for number, shape in self.shapes.items()}
        self._memories: defaultdict[int, set[int]] = defaultdict(set)  # those of each campaign's shapes
        for shape in self._shape_ids:
            self._memories[shape.campaign].add(shape.memory)
        self.counts: dict[State, dict[tuple[int, int], int]] = {state: {} for state in State}  # by pilot and shape
        for state, pilot, shape, count in sql.execute("SELECT * FROM counts"):
            self.counts[state][pilot, shape] = count

    def query(self, statement: str, *parameters: object) -> list[Any]:
        self._flush()
        return self._sql.execute(statement, parameters).fetchall()

    def rows(self, condition: str, *parameters: object) -> list[Row]:
        found = self.query(f"SELECT * FROM payloads WHERE {condition}", *parameters)
        return [Row(number, _STATES[state], *rest) for number, state, *rest in found]

    def rows_by_id(self, ids: Iterable[int]) -> dict[int, Row]:
        return {row.id: row for row in self.rows(f"id {AMONG}", listing(ids))}

    def take(self, state: State, pilot: int, shape: int, limit: int, *, newest: bool = False) -> list[Row]:
        order = "DESC" if newest else ""
        return self.rows(f"state=? AND pilot=? AND shape=? ORDER BY id {order} LIMIT ?", state, pilot, shape, limit)

    def held_by(self, pilot: int, states: Iterable[State]) -> list[Row]:
        return [row for state in states for row in self.rows("state=? AND pilot=?", state, pilot)]

    def pages(self, condition: str, *parameters: object) -> Iterator[list[Row]]:
        """All matching rows in order of id, a bounded number at a time."""
        after = 0
        while page := self.rows(f"id>? AND ({condition}) ORDER BY id LIMIT {PAGE}", after, *parameters):
            after = page[-1].id
            yield page

    def specs(self, ids: Iterable[int]) -> dict[int, tuple[int, bytes]]:
        """The origin and the encoded Payload of each."""
        found = self.query(f"SELECT id, origin, spec FROM specs WHERE id {AMONG}", listing(ids))
        return {number: (origin, spec) for number, origin, spec in found}

    def origin(self, number: int) -> bytes:
        """An encoded Origin."""
        return bytes(self.query("SELECT body FROM origins WHERE id=?", number)[0][0])

    def count(self, states: Iterable[State], *, pilot: int | None = None, campaign: int | None = None) -> int:
        return sum(
            count
            for state in states
            for (holder, shape), count in self.counts[state].items()
            if pilot in (None, holder) and campaign in (None, self.shapes[shape].campaign)
        )

    def pilot(self, number: int) -> Pilot:
        if number in self.pilots:
            return self.pilots[number]
        return msgspec.json.decode(self.query("SELECT body FROM pilots WHERE id=?", number)[0][0], type=Pilot)

    def pilot_name(self, number: int | str) -> str:
        return f"gapfit-{self.ledger.tag}-{number}"

    def pilot_folder(self, number: int) -> str:
        return f"{self.root}/pilots/{number}"

    def sandbox(self, pilot: int, payload: int, attempt: int) -> str:
        statement = "SELECT sandbox FROM resumptions WHERE payload=? AND attempt=?"
        if attempt > 1 and (resumed := self._sql.execute(statement, (payload, attempt)).fetchone()):
            return f"{self.root}/{resumed[0]}"
        return sandbox_path(self.pilot_folder(pilot), payload, attempt)

    def note_sandbox(self, row: Row) -> None:
        """Remember whether the attempt that it is about to be given out for resumes an earlier one."""
        if row.resume_in:
            self._sql.execute("REPLACE INTO resumptions VALUES (?,?,?)", (row.id, row.attempt + 1, row.resume_in))
        elif row.attempt:
            self._sql.execute("DELETE FROM resumptions WHERE payload=? AND attempt=?", (row.id, row.attempt + 1))

    def shape_id(self, shape: Shape) -> int:
        if shape.memory and shape.memory not in (sizes := self._memories[shape.campaign]):
            if len(sizes) >= EXACT_SIZES:
                shape = shape.banded()
            sizes.add(shape.memory)
        if (number := self._shape_ids.get(shape)) is None:
            number = self._shape_ids[shape] = len(self.shapes) + 1
            self.shapes[number] = shape
            self._sql.execute(f"INSERT INTO shapes VALUES (?{',?' * len(shape)})", (number, *shape))
        return number

    def add(self, rows: Sequence[Row], specs: Sequence[tuple[int, int, bytes, int, bytes]]) -> None:
        self._sql.executemany(_INSERT, map(astuple, rows))
        self._sql.executemany("INSERT INTO specs VALUES (?,?,?,?,?)", specs)
        for row in rows:
            self._recount(row, 1)

    def respecify(self, specs: Sequence[tuple[int, bytes, int]]) -> None:
        """Each is an origin, an encoded Payload and an id."""
        if specs:
            self._sql.executemany("UPDATE specs SET origin=?, spec=? WHERE id=?", specs)

    def move(self, row: Row, state: State, *, pilot: int | None = None, shape: Shape | None = None) -> None:
        """The one place where a payload's state changes. Also saves the row's other fields."""
        if state != row.state and state not in MOVES[row.state]:
            raise AssertionError(f"payload {row.id} cannot go from {row.state} to {state}")
        self._recount(row, -1)
        row.state = state
        if pilot is not None:
            row.pilot = pilot
        if shape is not None:
            row.shape = self.shape_id(shape)
        self._recount(row, 1)
        self._moved[row.id] = row

    def record(self, attempt: Attempt) -> None:
        self._attempts.append(attempt)

    def record_ranks(self, row: Row, hosts: list[str], pids: list[int], exits: list[int | None]) -> None:
        """Of its latest attempt. An empty list leaves what was known."""
        lists = (listing(values) if values else None for values in (hosts, pids, exits))
        self._sql.execute(_RANKS, (row.id, row.attempt, *lists))

    def ranks(self, attempts: Sequence[Attempt]) -> list[list[Rank]]:
        """Of each. An attempt with none on record is a group of one."""
        found = self.query(f"SELECT * FROM ranks WHERE payload {AMONG}", listing({it.payload for it in attempts}))
        known = {(payload, number): lists for payload, number, *lists in found}
        ranks = []
        for attempt in attempts:
            stored = known.get((attempt.payload, attempt.number), (None, None, None))
            hosts, pids, exits = (msgspec.json.decode(text or "[]") for text in stored)
            if max(len(hosts), len(exits)) <= 1:
                hosts, exits = [attempt.host], [attempt.exit_code]
            ranks.append([Rank(rank, *fields) for rank, fields in enumerate(zip_longest(hosts, pids, exits))])
        return ranks

    def save(self, item: Campaign | Pilot) -> None:
        self.changes += 1
        self._edited[type(item), item.id] = item
        if isinstance(item, Campaign):
            self.campaigns[item.id] = item
        elif item.state == PilotState.DONE:
            self.pilots.pop(item.id, None)
        else:
            self.pilots[item.id] = item

    def commit(self, *, sync: bool) -> None:
        self._flush()
        for state, pilot, shape in self._recounted:
            if count := self.counts[state].get((pilot, shape)):
                self._sql.execute("INSERT OR REPLACE INTO counts VALUES (?,?,?,?)", (state, pilot, shape, count))
            else:
                self._sql.execute("DELETE FROM counts WHERE state=? AND pilot=? AND shape=?", (state, pilot, shape))
        self._recounted.clear()
        if (ledger := msgspec.json.encode(self.ledger)) != self._saved:
            self._sql.execute("INSERT OR REPLACE INTO ledger VALUES (1,?)", [ledger])
            self._saved = ledger
        if self._sql.in_transaction:
            self._database.commit(sync=sync)

    def close(self) -> None:
        self._database.close()

    def _recount(self, row: Row, change: int) -> None:
        counts, key = self.counts[row.state], (row.pilot, row.shape)
        if count := counts.get(key, 0) + change:
            counts[key] = count
        else:
            del counts[key]
        self._recounted.add((row.state, *key))
        self.changes += 1

    def _flush(self) -> None:
        if self._moved:
            self._sql.executemany(_UPDATE, map(astuple, self._moved.values()))
            self._moved.clear()
        if self._attempts:
            self._sql.executemany(_RECORD, map(astuple, self._attempts))
            self._attempts.clear()
        while self._edited:
            item = self._edited.popitem()[1]
            body = msgspec.json.encode(item)
            if isinstance(item, Campaign):
                self._sql.execute("INSERT OR REPLACE INTO campaigns VALUES (?,?)", (item.id, body))
            else:
                done = item.state == PilotState.DONE
                self._sql.execute("INSERT OR REPLACE INTO pilots VALUES (?,?,?)", (item.id, done, body))
