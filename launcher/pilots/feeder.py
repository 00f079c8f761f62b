"""Keeps pilots supplied. Payloads bind late: a pilot holds enough to fill its cores, and about a minute more.

Empty cores everywhere are filled before any pilot gets work in advance. A running pilot with empty cores takes
from those that hold work in advance, and one with nothing left to take is told to end.
"""

import math
import time
from collections import Counter

from gapfit.launcher.pilots.demand import open_to_batch, time_left, weight
from gapfit.launcher.pilots.post import Post
from gapfit.payload.states import IN_PILOT, State
from gapfit.pilot.records import Drain
from gapfit.workspace.moves import release
from gapfit.workspace.records import Pilot, Shape
from gapfit.workspace.store import Store

BULK = 10_000  # the most that a pilot holds beyond twice its cores
HANDFUL = 1000  # given in one go, so that the pilot can start on them while the rest are packed
REFILL = 0.75  # of its fill, below which a pilot is topped up: fewer, larger writes
RECALL_INTERVAL = 1.0


class _Stock:
    """What one pilot holds."""

    def __init__(self, store: Store, pilot: Pilot, campaigns: set[int]) -> None:
        self.pilot = pilot
        self.held: Counter[int] = Counter()  # by shape
        self.cores = 0
        self._left = time_left(pilot)
        lent_to = pilot.campaign
        self._campaigns = campaigns if lent_to is None else set() if store.campaigns[lent_to].paused else {lent_to}

    def fits(self, shape: Shape) -> bool:
        return shape.campaign in self._campaigns and shape.cores <= self.pilot.cores and shape.time <= self._left

    def add(self, number: int, shape: Shape, count: int) -> None:
        self.held[number] += count
        self.cores += count * shape.cores

    @property
    def empty_cores(self) -> int:
        return self.pilot.slots - self.cores


class Feeder:
    def __init__(self, store: Store, post: Post) -> None:
        self._store = store
        self._post = post
        self._recalled_at: dict[int, float] = {}

    def feed(self) -> None:
        store = self._store
        campaigns = open_to_batch(store)
        stocks = {pilot.id: _Stock(store, pilot, campaigns) for pilot in store.pilots.values() if pilot.takes_work}
        for state in IN_PILOT:
            for (pilot, number), count in store.counts[state].items():
                if pilot in stocks:
                    stocks[pilot].add(number, store.shapes[number], count)
        ready = sorted((number for _, number in store.counts[State.READY]), key=lambda n: store.shapes[n].rank())
        order = sorted(stocks.values(), key=lambda stock: (not stock.pilot.hosts, -stock.empty_cores))
        for stock in order:
            for number in ready:
                if stock.empty_cores > 0 and stock.fits(store.shapes[number]):
                    self._give(stock, number, stock.empty_cores // store.shapes[number].cores)
        for stock in order:
            self._stock_up(stock, ready, order)
        self._recalled_at = {n: at for n, at in self._recalled_at.items() if at > time.monotonic() - RECALL_INTERVAL}
        self._recall_paused(stocks)
        for stock in order:
            if stock.pilot.hosts and stock.empty_cores > 0 and not self._borrow(stock, stocks) and not stock.cores:
                stock.pilot.draining = True
                store.save(stock.pilot)
                self._post.send(stock.pilot, Drain())

    def _give(self, stock: _Stock, number: int, count: int) -> int:
        store, pilot = self._store, stock.pilot
        if count <= 0 or (0, number) not in store.counts[State.READY]:
            return 0
        rows = store.take(State.READY, 0, number, count)
        for row in rows:
            if row.stages_in:
                row.turn += 1
                store.move(row, State.STAGING_IN, pilot=pilot.id)
        if direct := [row for row in rows if not row.stages_in]:
            self._post.assign(pilot, direct)
        stock.add(number, store.shapes[number], len(rows))
        return len(rows)

    def _stock_up(self, stock: _Stock, ready: list[int], everyone: list[_Stock]) -> None:
        """Each width and priority has a backlog of its own, so that urgent or narrow work is at hand when it fits."""
        store, fill = self._store, 2 * stock.pilot.slots
        loads: dict[tuple[int, int], float] = {}

        def cost(shape: Shape) -> float:
            return shape.cores * max(weight(store, shape), fill / (fill + BULK))

        for number in ready:
            shape = store.shapes[number]
            if not (waiting := store.counts[State.READY].get((0, number))) or not stock.fits(shape):
                continue
            if (kind := (shape.cores, shape.priority)) not in loads:
                held = ((store.shapes[other], count) for other, count in stock.held.items())
                load = sum(n * cost(it) for it, n in held if it.cores == shape.cores and it.priority >= shape.priority)
                loads[kind] = load if load < fill * REFILL else fill
            if (room := math.ceil((fill - loads[kind]) / cost(shape))) > 0:
                takers = [other for other in everyone if other.fits(shape)]
                total = waiting + sum(other.held[number] for other in takers)
                share = math.ceil(total * stock.pilot.slots / sum(other.pilot.slots for other in takers))
                count = min(room, share - stock.held[number], max(HANDFUL, fill))
                loads[kind] += cost(shape) * self._give(stock, number, count)

    def _recall(self, pilot: Pilot, number: int, count: int) -> None:
        if pilot.id not in self._recalled_at:
            self._recalled_at[pilot.id] = time.monotonic()
            self._post.recall(pilot, self._store.take(State.ASSIGNED, pilot.id, number, count, newest=True))

    def _recall_paused(self, stocks: dict[int, _Stock]) -> None:
        store = self._store
        for state in (State.STAGING_IN, State.ASSIGNED):
            for (pilot, number), count in list(store.counts[state].items()):
                if pilot in stocks and store.campaigns[store.shapes[number].campaign].paused:
                    if state == State.ASSIGNED:
                        self._recall(stocks[pilot].pilot, number, count)
                    else:
                        for row in store.take(state, pilot, number, count):
                            release(store, row)

    def _borrow(self, hungry: _Stock, stocks: dict[int, _Stock]) -> bool:
        """Ask for work that others cannot start now. Returns whether there is any."""
        found = False
        for (pilot, number), count in self._store.counts[State.ASSIGNED].items():
            shape, lender = self._store.shapes[number], stocks.get(pilot)
            if lender and lender is not hungry and hungry.fits(shape) and shape.cores <= hungry.empty_cores:
                spare = min(count, -lender.empty_cores // shape.cores) if lender.pilot.hosts else count
                if spare > 0:
                    found = True
                    self._recall(lender.pilot, number, min(spare, max(hungry.empty_cores // shape.cores, spare // 2)))
        return found
