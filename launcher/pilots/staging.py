"""Runs the transfers of payloads that are staging in or out. What is to be done is read from their states."""

from functools import partial

from gapfit.launcher.pilots import results
from gapfit.launcher.pilots.post import Post
from gapfit.launcher.threads import Pool
from gapfit.payload.errors import GapfitError
from gapfit.payload.files import Input
from gapfit.payload.model import Payload, decode_payload
from gapfit.payload.states import State
from gapfit.stagers import LostOutputError
from gapfit.workspace.moves import release
from gapfit.workspace.owner import Owner
from gapfit.workspace.records import Row

THREADS = 4  # in each direction, so that a slow stage-out holds up no stage-in
IN_FLIGHT = 256
CACHE = "cache"


class Staging:
    def __init__(self, owner: Owner, post: Post) -> None:
        self._owner = owner
        self._store = owner.store
        self._post = post
        self._pools = {state: Pool(THREADS, owner.wakeup) for state in (State.STAGING_IN, State.STAGING_OUT)}
        self._busy: set[int] = set()

    def collect(self) -> None:
        for pool in self._pools.values():
            pool.finish()

    def start(self) -> None:
        store = self._store
        for state, pool in self._pools.items():
            if pool.pending <= IN_FLIGHT // 2 and store.count([state]) > pool.pending:
                rows = [row for row in store.rows("state=? LIMIT ?", state, IN_FLIGHT) if row.id not in self._busy]
                specs = store.specs(row.id for row in rows)
                for row in rows:
                    self._busy.add(row.id)
                    begin = self._begin_in if state == State.STAGING_IN else self._begin_out
                    begin(pool, row, decode_payload(specs[row.id][1]))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _current(self, old: Row) -> Row | None:
        """The payload, unless it has moved on while its transfer ran."""
        self._busy.remove(old.id)
        self._store.changes += 1
        row = self._store.rows("id=?", old.id)[0]
        return row if (row.state, row.turn) == (old.state, old.turn) else None

    def _begin_in(self, pool: Pool, row: Row, payload: Payload) -> None:
        from gapfit.stagers.local import stage_in

        cache = f"{self._store.pilot_folder(row.pilot)}/{CACHE}"
        pool.start(
            lambda: [Input(stage_in(item.url, cache), item.name) for item in payload.inputs],
            partial(self._staged_in, row),
        )

    def _staged_in(self, old: Row, result: list[Input] | GapfitError) -> None:
        if row := self._current(old):
            if isinstance(result, GapfitError):
                results.fail(self._store, row, str(result))
            else:
                self._post.assign(self._store.pilots[row.pilot], [row], result)

    def _begin_out(self, pool: Pool, row: Row, payload: Payload) -> None:
        from gapfit.stagers.local import stage_out

        statement = "SELECT pilot, wall_seconds FROM attempts WHERE payload=? AND number=?"
        pilot, wall = self._store.query(statement, row.id, row.attempt)[0]
        sandbox = self._store.sandbox(pilot, row.id, row.attempt)
        outputs = [] if row.superseded else payload.outputs  # a changed payload's outputs are not this attempt's
        pool.start(
            partial(stage_out, sandbox, outputs, self._owner.confirm),
            partial(self._staged_out, row, wall),
        )

    def _staged_out(self, old: Row, wall: float, result: object) -> None:
        if not (row := self._current(old)):
            return
        if row.superseded:
            release(self._store, row)
        elif isinstance(result, GapfitError):
            row.undelivered = not isinstance(result, LostOutputError)
            results.fail(self._store, row, str(result))
        else:
            results.finish(self._store, row, wall)
