"""The report of a workspace. The store sums the attempts, and the rest is read a page at a time."""

import math
import time
from collections.abc import Iterator
from itertools import chain, takewhile

import msgspec

from gapfit.launcher.report.summary import hours, summarise
from gapfit.launcher.simulator.model import Span
from gapfit.payload.states import Outcome, State
from gapfit.workspace.lease import Holder
from gapfit.workspace.queries import launcher_status
from gapfit.workspace.records import Pilot, Sample
from gapfit.workspace.report import Report, Waste
from gapfit.workspace.store import PAGE, Store

# For each pilot: the share of a node that one core is, and until when its attempts can have run.
_SHARES = "CREATE TEMP TABLE shares (pilot INTEGER PRIMARY KEY, share, until)"
# A checkpoint is kept if each attempt after it resumed, up to one that succeeded or else for as long as it can go on.
_GOES_ON = f"""
coalesce(
    (
        SELECT sandbox IS NOT NULL FROM attempts later
        LEFT JOIN resumptions ON (resumptions.payload, resumptions.attempt) = (later.payload, later.number)
        WHERE later.payload = attempts.payload AND later.number > attempts.number
            AND (sandbox IS NULL OR later.outcome = '{Outcome.SUCCEEDED}')
        ORDER BY later.number LIMIT 1
    ),
    resume_in IS NOT NULL AND state NOT IN ('{State.FAILED}', '{State.CANCELLED}')
)
"""
# One pass with no GROUP BY, which would sort every attempt in memory.
_SUMS = f"""
SELECT total(used * (fate = 'kept')), total(used * (fate = 'running')),
       total(used * (fate = 'cut')), total(used * (fate = 'failed'))
FROM (
    SELECT cores * share * max(coalesce(wall_seconds, until - started, 0), 0) AS used,
        CASE
            WHEN outcome = '{Outcome.SUCCEEDED}' THEN 'kept'
            WHEN outcome IS NULL THEN 'running'
            WHEN outcome IN ('{Outcome.FAILED}', '{Outcome.KILLED}') THEN 'failed'
            WHEN outcome != '{Outcome.SAVED}' THEN 'cut'
            WHEN {_GOES_ON} THEN 'kept'
            ELSE 'failed'
        END AS fate
    FROM attempts
    CROSS JOIN shares ON shares.pilot = attempts.pilot
    CROSS JOIN payloads ON payloads.id = attempts.payload
    LIMIT -1  -- keeps SQLite from working out `used` and `fate` anew for each sum
)
"""


def _pilots(store: Store) -> Iterator[Pilot]:
    for after in range(0, store.ledger.pilots, PAGE):
        for (body,) in store.query("SELECT body FROM pilots WHERE id BETWEEN ? AND ?", after + 1, after + PAGE):
            yield msgspec.json.decode(body, type=Pilot)


def _samples(store: Store) -> Iterator[Sample]:
    after = -math.inf
    while page := store.query(f"SELECT * FROM samples WHERE time>? ORDER BY time LIMIT {PAGE}", after):
        after = page[-1][0]
        yield from map(Sample._make, page)


def _watched(store: Store, owner: Holder, now: float) -> list[float]:
    """When the machine was first and last watched, if ever."""
    busy = "SELECT time FROM samples WHERE others OR pilots OR idle ORDER BY time {} LIMIT 1"
    if not (first := store.query(busy.format("ASC"))):
        return []
    last = store.query(busy.format("DESC"))[0][0]
    if (until := store.query("SELECT min(time) FROM samples WHERE time>?", last)[0][0]) is None:
        alive = launcher_status(store, owner).state in ("running", "draining")
        until = now if alive else store.ledger.launcher and store.ledger.launcher.surveyed
    return [first[0][0], max(until or last, last)]


def account(store: Store, owner: Holder) -> Report:
    now, held, given_back = time.time(), [], []
    store.query("DROP TABLE IF EXISTS shares")
    store.query(_SHARES)
    for pilot in _pilots(store):
        if pilot.started is None:
            continue
        nodes = 1 if pilot.system == "local" else pilot.nodes  # local workers share one host
        limit = pilot.started + (pilot.seconds or math.inf)
        end = max(min(pilot.ended or now, limit), pilot.started)
        held.append(Span("", nodes, pilot.started, end))
        if pilot.given_back and pilot.ended:
            given_back.append(Span("", nodes, end, limit if pilot.seconds else end))
        store.query("INSERT INTO shares VALUES (?,?,?)", pilot.id, nodes / max(pilot.slots, 1), end)
    kept, running, cut, failed = store.query(_SUMS)[0]
    watched = _watched(store, owner, now)
    moments = watched + [moment for span in held for moment in (span.start, span.end)]
    window = (min(moments), max(moments)) if moments else None
    samples = _samples(store)
    if watched:  # a launcher that died could not say that it had stopped watching
        samples = chain(takewhile(lambda it: it.time < watched[1], samples), [Sample(watched[1], 0, 0, 0, "")])
    report = summarise(window, samples, held, given_back, harvested=kept, running=running)
    report.waste = Waste(hours(cut), hours(failed), hours(report.node_hours.wasted * 3600 - cut - failed))
    return report
