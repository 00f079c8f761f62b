"""Keeps pilots supplied. Payloads bind late: a pilot holds enough to fill its cores, and about a minute more.

Empty cores everywhere are filled before any pilot gets work in advance. A running pilot with empty cores takes
from those that hold work in advance, and one with nothing left to take is told to end.
"""

import itertools
import math
import time
from collections import Counter, defaultdict

from gapfit.launcher.pilots.demand import expected, footprint, needs, open_to_batch, time_left, weight
from gapfit.launcher.pilots.post import Post
from gapfit.launcher.pilots.tally import Tally
from gapfit.launcher.planner.estimates import favoured
from gapfit.payload.states import IN_PILOT, State
from gapfit.pilot.records import Drain
from gapfit.workspace.moves import release
from gapfit.workspace.needs import Need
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
        self._store = store
        self.held: Counter[int] = Counter()  # by shape
        self._tally = Tally(pilot.node_sizes)
        self._left = time_left(pilot)
        lent_to = pilot.campaign
        if lent_to is not None:
            campaigns = set() if store.holding or store.campaigns[lent_to].paused else {lent_to}
        self._campaigns = campaigns

    def fits(self, shape: Shape) -> bool:
        allowed = shape.campaign in self._campaigns and footprint(self._store, shape).fits(self.pilot.node_sizes)
        return allowed and needs(self._store, shape, self.pilot, self._left) <= self._left

    def prefer(self, ready: list[int]) -> list[int]:
        """Among shapes of one priority and width: the favoured, then those that fit, then the shortest of the rest."""
        if not self.pilot.backfill:
            return ready
        store, bound = self._store, min(self._left, favoured(time.time() - (self.pilot.started or time.time())))

        def order(number: int) -> tuple[int, tuple[int, ...], bool, float]:
            shape = store.shapes[number]
            seconds = expected(store, shape).time
            return -shape.priority, shape.breadth(), seconds > bound, seconds if seconds > self._left else -seconds

        return sorted(ready, key=order)

    def add(self, number: int, shape: Shape, count: int) -> None:
        self.held[number] += count
        self._tally.add(footprint(self._store, shape), count)

    def room(self, shape: Shape | None = None) -> int:
        """For how many more such payloads, or single cores, it has room now; below 0, how many it holds in advance."""
        return self._tally.room(footprint(self._store, shape) if shape else Need())

    def heft(self, shape: Shape) -> float:
        return self._tally.heft(footprint(self._store, shape))


def has_work(store: Store, pilot: Pilot) -> bool:
    """Whether anything is ready that this pilot could take."""
    stock = _Stock(store, pilot, open_to_batch(store))
    return any(stock.fits(store.shapes[number]) for _, number in store.counts[State.READY])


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
        order = sorted(stocks.values(), key=lambda stock: (not stock.pilot.hosts, -stock.room()))
        for stock in order:
            for number in stock.prefer(ready) if stock.room() > 0 else ():
                if stock.room() <= 0:
                    break
                if stock.fits(shape := store.shapes[number]):
                    self._give(stock, number, stock.room(shape))
        widths = defaultdict(list)
        for number in ready:
            widths[store.shapes[number].breadth()].append(number)
        for stock, alike in itertools.product(order, widths.values()):
            self._stock_up(stock, stock.prefer(alike), order)
        self._recalled_at = {n: at for n, at in self._recalled_at.items() if at > time.monotonic() - RECALL_INTERVAL}
        self._recall_paused(stocks)
        for stock in order:
            if (
                stock.pilot.hosts
                and stock.room() > 0
                and not self._borrow(stock, stocks)
                and not (stock.held.total() or (store.expecting and stock.pilot.campaign is None))
            ):
                stock.pilot.draining = True
                store.save(stock.pilot)
                self._post.send(stock.pilot, Drain())

    def _give(self, stock: _Stock, number: int, count: int) -> int:
        store, pilot = self._store, stock.pilot
        if count <= 0 or (0, number) not in store.counts[State.READY]:
            return 0
        rows = store.take(State.READY, 0, number, count)
        direct = []
        for row in rows:
            if row.stages_in and not row.resume_in:
                row.turn += 1
                store.move(row, State.STAGING_IN, pilot=pilot.id)
            else:
                direct.append(row)
        if direct:
            self._post.assign(pilot, direct)
        stock.add(number, store.shapes[number], len(rows))
        return len(rows)

    def _stock_up(self, stock: _Stock, ready: list[int], everyone: list[_Stock]) -> None:
        """Each width has a backlog of its own, in which less urgent work does not count against more urgent."""
        store, fill = self._store, 2 * stock.pilot.slots
        width, allowance, load, limit = store.shapes[ready[0]].breadth(), max(HANDFUL, fill), 0.0, fill * REFILL
        held = [
            (store.shapes[number], n) for number, n in stock.held.items() if store.shapes[number].breadth() == width
        ]
        held.sort(key=lambda entry: entry[0].priority)

        def cost(shape: Shape) -> float:
            return stock.heft(shape) * max(weight(store, shape), fill / (fill + BULK))

        for number in ready:
            shape = store.shapes[number]
            while held and held[-1][0].priority >= shape.priority:
                other, count = held.pop()
                load += count * cost(other)
            if load >= limit or allowance <= 0:
                return
            if (waiting := store.counts[State.READY].get((0, number))) and stock.fits(shape):
                takers = [other for other in everyone if other.fits(shape)]
                total = waiting + sum(other.held[number] for other in takers)
                share = math.ceil(total * stock.pilot.slots / sum(other.pilot.slots for other in takers))
                room = math.ceil((fill - load) / cost(shape))
                given = self._give(stock, number, min(room, share - stock.held[number], allowance))
                load, allowance, limit = load + given * cost(shape), allowance - given, fill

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
            if lender and lender is not hungry and hungry.fits(shape) and (room := hungry.room(shape)) > 0:
                spare = min(count, -lender.room(shape)) if lender.pilot.hosts else count
                if spare > 0:
                    found = True
                    self._recall(lender.pilot, number, min(spare, max(room, spare // 2)))
        return found
