"""The payloads that a source has given us, from their arrival until it has taken their results."""

import itertools
import time
from collections import Counter
from collections.abc import Iterable

import msgspec

from gapfit.launcher.sources.base import Ending, Offer, Update, Verdict
from gapfit.payload.environment import remote_origin
from gapfit.payload.model import decode_payload
from gapfit.payload.states import UNFINISHED, UNSTARTED, State
from gapfit.workspace import moves
from gapfit.workspace.queries import count_unreported
from gapfit.workspace.records import Attempt, Row
from gapfit.workspace.selection import name_key
from gapfit.workspace.store import AMONG, Order, Store, listing
from gapfit.workspace.submit import append, origin_id, remote_campaign

LONGEST_REST = 600.0
LARGEST_CALL = 32 * 2**20  # bytes of results, so that it ends within its time limit
# What a source is told: before, during or after its run.
_STAGE = f"""
CASE WHEN p.state IN ({", ".join(f"'{state}'" for state in UNSTARTED)}) THEN '{State.ASSIGNED}'
WHEN p.state='{State.RUNNING}' THEN p.state ELSE '{State.STAGING_OUT}' END
"""
# CROSS JOIN keeps SQLite walking the holdings, which are few beside all the payloads that there have been.
_BOTH = "holdings h CROSS JOIN payloads p ON p.id=h.payload"


class Holdings:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.count = count_unreported(store)
        self._recalled: dict[int, str] = {}  # with why they are to be handed back

    def admit(self, offers: list[Offer]) -> list[Row]:
        store, now, rows = self._store, time.time(), list[Row]()
        origin = origin_id(store, remote_origin())
        for name, group in itertools.groupby(sorted(offers, key=lambda it: it.campaign), lambda it: it.campaign):
            campaign, alike, names = remote_campaign(store, name), list(group), set[str]()
            payloads = [msgspec.structs.replace(it.payload, name=self._name(campaign.id, it, names)) for it in alike]
            added = append(store, campaign.id, origin, {name_key(it.name or ""): it for it in payloads})
            for row, offer in zip(added, alike, strict=True):
                statement = "INSERT INTO holdings (payload, ticket, seen, since, stage, stage_since, told_at) VALUES "
                store.query(f"{statement}(?,?,?3,?4,?5,?4,?4)", row.id, offer.ticket, row.state, now, State.ASSIGNED)
                if offer.refusal:
                    self.hand_back([row], offer.refusal)
            rows += added
        self.count += len(rows)
        return rows

    def _name(self, campaign: int, offer: Offer, taken: set[str]) -> str:
        """A source may give the same one twice, and each must be reported on."""
        statement, first = "SELECT 1 FROM specs WHERE campaign=? AND key=?", offer.payload.name or ""
        names = itertools.chain([first], (f"{first}-{n}" for n in itertools.count(2)))
        taken.add(
            name := next(
                it for it in names if not (it in taken or self._store.query(statement, campaign, name_key(it)))
            )
        )
        return name

    def watch(self) -> None:
        """Note when each has changed its state."""
        self._store.query(
            f"""
            UPDATE holdings SET staged=staged + (seen=?2)*(?1-since), seen=new.state, since=?1, stage=new.stage,
                stage_since=iif(holdings.stage=new.stage, stage_since, ?1)
            FROM (SELECT p.id, p.state, {_STAGE} AS stage FROM {_BOTH} WHERE p.state!=h.seen LIMIT -1) AS new
            WHERE payload=new.id
            """,
            time.time(),
            State.STAGING_IN,
        )

    def unstarted(self, since: float, shapes: Iterable[int]) -> list[Row]:
        """Those of these shapes that have waited since then."""
        statement = f"SELECT p.id FROM {_BOTH} WHERE h.stage_since<=? AND p.state {AMONG} AND p.shape {AMONG}"
        found = self._store.query(statement, since, listing(UNSTARTED), listing(shapes))
        return list(self._store.rows_by_id(number for (number,) in found).values())

    def is_any_running(self, after: float, by: float) -> bool:
        """Of those that started between these times."""
        statement = "SELECT 1 FROM holdings WHERE stage=? AND stage_since BETWEEN ? AND ? LIMIT 1"
        return bool(self._store.query(statement, State.RUNNING, after, by))

    def hand_back(self, rows: list[Row], reason: str) -> None:
        """One that a pilot holds is only asked for, since it may have started."""
        for row in rows:
            if row.state == State.ASSIGNED:
                self._store.orders.append(Order("recall", row.pilot, row.id))
                self._recalled[row.id] = reason
            else:
                row.error = f"handed back: {reason}"
                self._store.move(row, State.CANCELLED, pilot=0)
        self._judge([row.id for row in rows if row.state == State.CANCELLED], Verdict.RETURNED)

    def catch_recalled(self) -> None:
        """In each step, before the feeder can give them out again."""
        for row in self._store.rows_by_id(self._recalled).values() if self._recalled else ():
            if row.state != State.ASSIGNED:
                self.hand_back([row] * (row.state in UNSTARTED), self._recalled.pop(row.id))

    def kill(self, ids: list[int]) -> None:
        rows = [row for row in self._store.rows_by_id(ids).values() if row.state in UNFINISHED]
        self._judge([row.id for row in rows], Verdict.KILLED)
        for row in rows:
            if not row.killed:
                row.killed = True
                moves.interrupt(self._store, row)

    def _judge(self, ids: list[int], verdict: Verdict) -> None:
        if ids:
            self._store.query(f"UPDATE holdings SET verdict=? WHERE payload {AMONG}", verdict, listing(ids))

    def ended(self, besides: Iterable[int], limit: int) -> list[tuple[int, bytes, Ending, list[str]]]:
        """Those whose result is still to be made, each with its ticket and what can go once that is taken."""
        store = self._store
        statement = f"SELECT payload, ticket, verdict, staged FROM holdings WHERE result IS NULL AND NOT seen {AMONG}"
        found = store.query(
            f"{statement} AND NOT payload {AMONG} LIMIT ?", listing(UNFINISHED), listing(besides), limit
        )
        rows, specs, endings = store.rows_by_id(it[0] for it in found), store.specs(it[0] for it in found), []
        for number, ticket, verdict, staged in found:
            row, payload = rows[number], decode_payload(specs[number][1])
            attempts = [Attempt(*it) for it in store.query("SELECT * FROM attempts WHERE payload=?", number)]
            sandboxes = [store.sandbox(attempt.pilot, number, attempt.number) for attempt in attempts]
            litter = [f"{sandbox}/{item.name}" for sandbox in sandboxes for item in payload.inputs]
            litter += [item.url for item in payload.inputs if item.url.startswith(f"{store.root}/source/")]
            if row.state == State.FINISHED:
                litter += [f"{sandbox}/{item.name}" for sandbox in sandboxes for item in payload.outputs if item.url]
            verdict = Verdict(verdict) if verdict and row.state == State.CANCELLED else None
            ending = Ending(row.state, row.error, verdict, staged)
            if attempts:
                ending.attempt, ending.sandbox = attempts[-1], sandboxes[-1]
                ending.job = store.pilot(ending.attempt.pilot).job
            endings.append((number, ticket, ending, litter))
        return endings

    def conclude(self, number: int, result: bytes, litter: list[str]) -> None:
        statement = "UPDATE holdings SET result=?, litter=?, rests_until=0, refusals=0 WHERE payload=?"
        self._store.query(statement, result, listing(litter), number)

    def due(self, settled: float, beaten: float, most: int) -> tuple[list[int], bool]:
        """What to report next, results first, and whether that is all that one call can take.

        A state that came after `settled` may soon be over, and is not yet worth telling.
        """
        news = "result NOT NULL OR (told IS NOT stage AND stage_since<=?) OR told_at<=?"
        return self._choose(f"refusals=0 AND ({news}) ORDER BY result IS NULL, told_at", most, settled, beaten)

    def rested(self, most: int) -> list[int]:
        """Those that were refused, and are to be tried again."""
        return self._choose("refusals>0 AND rests_until<=? ORDER BY rests_until", most, time.time())[0]

    def _choose(self, which: str, most: int, *terms: float) -> tuple[list[int], bool]:
        statement = f"SELECT payload, ifnull(length(result), 0) FROM holdings WHERE {which} LIMIT ?"
        found = self._store.query(statement, *terms, most)
        before = itertools.accumulate((size for _, size in found), initial=0)
        chosen = [number for (number, _), size in zip(found, before, strict=False) if size < LARGEST_CALL]
        return chosen, len(found) == most or len(chosen) < len(found)

    def updates(self, ids: list[int]) -> dict[int, Update]:
        host = "(SELECT host FROM attempts a WHERE a.payload=h.payload ORDER BY number DESC LIMIT 1)"
        statement = f"SELECT payload, ticket, stage, {host}, result, refusals FROM holdings h WHERE payload {AMONG}"
        found = self._store.query(statement, listing(ids))
        return {number: Update(ticket, State(stage), *rest) for number, ticket, stage, *rest in found}

    def litter(self, ids: Iterable[int]) -> dict[int, list[str]]:
        found = self._store.query(f"SELECT payload, litter FROM holdings WHERE payload {AMONG}", listing(ids))
        return {number: msgspec.json.decode(litter) for number, litter in found if litter}

    def told(self, states: dict[int, State], at: float) -> None:
        for state in Counter(states.values()):
            ids = listing(number for number, told in states.items() if told == state)
            self._store.query(
                f"UPDATE holdings SET told=?, told_at=?, refusals=0 WHERE payload {AMONG}", state, at, ids
            )

    def refused(self, ids: list[int], rest: float) -> None:
        rests = "rests_until=?1 + min(?2 * (1 << min(refusals, 20)), ?3)"
        statement = f"UPDATE holdings SET {rests}, refusals=refusals+1 WHERE payload {AMONG}"
        self._store.query(statement, time.time(), rest, LONGEST_REST, listing(ids))

    def any_refused(self) -> bool:
        return bool(self._store.query("SELECT 1 FROM holdings WHERE refusals>0 LIMIT 1"))

    def settle(self, ids: list[int]) -> None:
        self._store.query(f"DELETE FROM holdings WHERE payload {AMONG}", listing(ids))
        self.count -= len(ids)
