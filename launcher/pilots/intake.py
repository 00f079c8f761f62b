"""Stage-in, as the store sees it.

The feeder binds a payload to a pilot, and it is assigned once its inputs are there. If they are slow it is *set aside*:
it stays `staging-in` with no pilot, so that other work takes its place, and is `ready` again when they have come.
The inputs of the next payloads that are ready are fetched *ahead*, with no change of state.
"""

import itertools
import json
import time
from collections import defaultdict
from functools import partial

from gapfit.launcher.pilots import results
from gapfit.launcher.pilots.demand import open_to_batch
from gapfit.launcher.pilots.lanes import Lanes
from gapfit.launcher.pilots.post import Post
from gapfit.launcher.pilots.supply import Need, Supply
from gapfit.launcher.settings import StagingSettings
from gapfit.payload.files import Input
from gapfit.payload.model import decode_payload
from gapfit.payload.states import State
from gapfit.stagers.base import Stagers
from gapfit.stagers.cache import Cache
from gapfit.stagers.fetch import source_of
from gapfit.workspace.lease import Role
from gapfit.workspace.moves import release
from gapfit.workspace.owner import Owner
from gapfit.workspace.records import Row
from gapfit.workspace.store import AMONG, listing

SLOW = 5.0
MOST_ASIDE, MOST_AHEAD, SHAPES_AHEAD = 10_000, 1000, 50
KEPT_FOR = 600.0  # how long one that was set aside keeps its room in the cache, while it waits for a pilot
LATER = 1e12  # added to the rank of what is only fetched ahead
ROUNDS = 0.25


class Intake:
    def __init__(self, owner: Owner, post: Post, lanes: Lanes, stagers: Stagers, settings: StagingSettings) -> None:
        assert owner.lease
        self._owner, self._store, self._post, self._lanes = owner, owner.store, post, lanes
        where = f"{owner.store.root}/cache", settings.cache_size, owner.lease.number
        self.supply = Supply(lanes, stagers, partial(Cache, *where, confirm=owner.confirm), lanes.share)
        self.cramped: dict[Need, None] = {}  # the disk has no room for their sandboxes
        self._needs: dict[int, Need] = {}
        self._turns: dict[int, int] = {}  # of those that are staging in
        self._bound: dict[int, float] = {}  # since when
        self._returned: dict[int, float] = {}  # when they were ready again, after being set aside
        self._pins: dict[int, list[str]] = {}
        self._ranks = itertools.count()
        self._since, self._next_round = time.monotonic(), 0.0
        for number, name in self._store.query("SELECT * FROM pins"):
            self._pins.setdefault(number, []).append(path := f"{self.supply.cache.folder}/{name}")
            self.supply.cache.pin([path])

    def distrust(self) -> None:
        """Someone has submitted or retried, and expects the sources as they are now."""
        self._since = time.monotonic()

    def step(self) -> None:
        store = self._store
        bound = sum(count for (pilot, _), count in store.counts[State.STAGING_IN].items() if pilot)
        if is_round := time.monotonic() >= self._next_round:
            self._take_up("")
            self._unpin()
            self.supply.settled |= self.cramped
            self.cramped.clear()
        elif bound != len(self._bound):
            self._take_up("AND pilot>0")
        self._settle()
        if is_round:
            began = time.monotonic()
            self.supply.review()
            self._set_aside(list(self._bound))
            self._look_ahead()
            self._next_round = began + max(ROUNDS, 20 * (time.monotonic() - began))

    def _take_up(self, only_bound: str) -> None:
        """Follow what the feeder and the users have done."""
        store = self._store
        turns = dict(store.query(f"SELECT id, turn FROM payloads WHERE state=? {only_bound}", State.STAGING_IN))
        for number in [number for number in (self._bound if only_bound else self._turns) if number not in turns]:
            self._forget(number)
        if not (new := [number for number, turn in turns.items() if self._turns.get(number) != turn]):
            return
        specs = store.specs(new)
        for row in store.rows_by_id(new).values():
            need = self._need(row.id, decode_payload(specs[row.id][1]).inputs)
            need.rank = need.rank if need.rank < LATER else next(self._ranks)
            self._turns[row.id] = row.turn
            if row.pilot:
                self._bound[row.id] = time.monotonic()
            self.supply.want(need, self._since)
        self._set_aside([number for number in new if number in self._bound])

    def _need(self, number: int, inputs: list[Input]) -> Need:
        if number in self._needs and self._needs[number].inputs != inputs:
            self._forget(number)
        if number not in self._needs:
            self._needs[number] = Need(number, inputs, LATER + next(self._ranks))
        return self._needs[number]

    def _forget(self, number: int) -> None:
        self.supply.drop(need := self._needs.pop(number))
        self.cramped.pop(need, None)
        for index in (self._turns, self._bound, self._returned):
            index.pop(number, None)

    def _settle(self) -> None:
        store, settled = self._store, [need for need in self.supply.settled if need.id in self._turns]
        self.supply.settled.clear()
        rows = store.rows_by_id(need.id for need in settled) if settled else {}
        staged = defaultdict[int, dict[int, list[Input]]](dict)  # by pilot and payload
        for need in settled:
            row = rows[need.id]
            if (row.state, row.turn) != (State.STAGING_IN, self._turns[row.id]):
                self._forget(row.id)
            elif need.error:
                self._forget(row.id)
                results.fail(store, row, need.error)
            elif need.missing:
                continue
            elif not self.supply.cache.leaves_room_for(sum(copy.size for copy in need.copies.values())):
                self.cramped[need] = None
            elif row.pilot:
                if self._pin(need):
                    inputs = [Input(need.copies[source_of(item)].path, item.name) for item in need.inputs]
                    staged[row.pilot][row.id] = inputs
                    self._forget(row.id)
            else:
                del self._turns[row.id]
                self._returned[row.id] = time.monotonic()
                release(store, row)
        for pilot, given in staged.items():
            pins = {number: [path.rpartition("/")[2] for path in self._pins.get(number, ())] for number in given}
            statement = "INSERT INTO pins SELECT CAST(a.key AS INT), b.value FROM json_each(?) a, json_each(a.value) b"
            store.query(statement, json.dumps(pins))
            self._post.assign(store.pilots[pilot], [rows[number] for number in given], given)

    def _pin(self, need: Need) -> bool:
        cache = self.supply.cache
        cached = {copy.path: source for source, copy in need.copies.items() if copy.source}
        if gone := cache.pin(cached):  # a more urgent payload took the room
            for path in gone:
                del need.copies[cached[path]]
                self.supply.want_again(need, cached[path])
            if need.error or not need.missing:
                self.supply.settled[need] = None
            return False
        if need.id in self._pins:
            self._release([need.id])
        if cached:
            self._pins[need.id] = list(cached)
        return True

    def _unpin(self) -> None:
        if self._pins:
            statement = f"SELECT id FROM payloads WHERE id {AMONG} AND state NOT IN (?,?)"
            ended = self._store.query(statement, listing(self._pins), State.ASSIGNED, State.RUNNING)
            self._release([number for (number,) in ended])

    def _release(self, numbers: list[int]) -> None:
        for number in numbers:
            self.supply.cache.unpin(self._pins.pop(number))
        if numbers:
            self._store.query(f"DELETE FROM pins WHERE payload {AMONG}", listing(numbers))

    def _is_slow(self, need: Need) -> bool:
        transfers = [self.supply.transfers[source] for source in need.missing]
        if need in self.cramped or any(transfer.fault for transfer in transfers):
            return True
        if need.id in self._returned:  # or the second look at its sources could set it aside for ever
            return False
        now = time.monotonic()
        return any(max(now - it.born, self._lanes.waited(it.host) if it.ticket else 0) > SLOW for it in transfers)

    def _set_aside(self, numbers: list[int]) -> None:
        store, room = self._store, MOST_ASIDE - len(self._turns) + len(self._bound)
        if room <= 0 or not (slow := [number for number in numbers if self._is_slow(self._needs[number])][:room]):
            return
        waiting = {store.shapes[shape].campaign for _, shape in store.counts[State.READY]}
        for row in store.rows_by_id(slow).values():
            # A lent pilot with nothing else to do may as well wait: its nodes are ours anyway.
            if row.state == State.STAGING_IN and store.pilots[row.pilot].campaign in (None, *waiting):
                del self._bound[row.id]
                store.move(row, State.STAGING_IN, pilot=0)

    def _look_ahead(self) -> None:
        store, rows = self._store, list[Row]()
        served = {pilot.campaign for pilot in store.pilots.values() if pilot.takes_work}
        served |= open_to_batch(store) if self._owner.holder.role >= Role.BATCH_RUN else set()
        shapes = [number for _, number in store.counts[State.READY] if store.shapes[number].campaign in served]
        for number in sorted(shapes, key=lambda number: store.shapes[number].rank())[:SHAPES_AHEAD]:
            if len(rows) < MOST_AHEAD and store.take(State.READY, 0, number, 1)[0].stages_in:
                rows += store.take(State.READY, 0, number, MOST_AHEAD - len(rows))
        ahead = {row.id: None for row in rows if row.stages_in and not row.resume_in}
        for row in store.rows_by_id(it for it in self._returned if it not in self._turns).values():
            paused = store.campaigns[store.shapes[row.shape].campaign].paused
            if row.state != State.READY or paused or time.monotonic() > self._returned[row.id] + KEPT_FOR:
                self._needs[row.id].rank += LATER
                del self._returned[row.id]
        kept = self._turns.keys() | self._returned.keys()
        for number in self._needs.keys() - kept - ahead.keys():
            self._forget(number)
        if not (self.supply.cramped or store.holding):
            new = [
                it for it in ahead if it not in kept and (it not in self._needs or self._needs[it].since < self._since)
            ]
            specs = store.specs(new) if new else {}
            for number in new:
                need = self._need(number, decode_payload(specs[number][1]).inputs)
                self.supply.want(need, self._since, remote_only=True)
