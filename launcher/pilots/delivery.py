"""Stage-out, as the store sees it. Each file is a transfer of its own, so one that fails repeats no other."""

import itertools
import time
from collections.abc import Callable
from functools import partial

from gapfit.launcher.pilots import results
from gapfit.launcher.pilots.lanes import Lanes, Transfer
from gapfit.payload.files import Output, masked
from gapfit.payload.model import decode_payload
from gapfit.payload.states import State
from gapfit.stagers import LostOutputError, StagingError
from gapfit.stagers.base import Stagers
from gapfit.stagers.deliver import Parcel, UnseenError, deliver, parcels
from gapfit.stagers.meter import Meter
from gapfit.workspace import targets
from gapfit.workspace.owner import Owner
from gapfit.workspace.records import Row

IN_FLIGHT = 256  # payloads, beside those whose transfers wait after a fault
MOST_DELAYED = 10_000
UNSEEN_FOR = 30.0  # how long a shared file system may take to show what a compute node wrote
ROUNDS = 0.5


class _Shipment:
    def __init__(self, row: Row, wall: float, rank: int) -> None:
        self.row, self.wall, self.rank = row, wall, rank
        self.transfers: set[Transfer] = set()
        self.parcels: dict[str, Parcel] = {}  # by URL
        self.listing = True  # nothing is sent until all its outputs are found sound
        self.error: str | None = None
        self.lost = False
        self.dropped = False  # its payload was killed or changed

    def is_for(self, row: Row) -> bool:
        return not self.dropped and (row.state, row.turn) == (self.row.state, self.row.turn)

    def take(self, found: list[Parcel]) -> None:
        for parcel in found:
            if (other := self.parcels.setdefault(parcel.url, parcel)).path != parcel.path:
                both = f"its outputs {other.name!r} and {parcel.name!r}"
                self.error = f"{both} would both be written to {masked(parcel.url)}: give each its own `url`"


class Delivery:
    def __init__(self, owner: Owner, lanes: Lanes, stagers: Stagers, written: Callable[[str], None]) -> None:
        self._owner, self._store, self._lanes, self._stagers = owner, owner.store, lanes, stagers
        self._written = written
        self._shipments: dict[int, _Shipment] = {}
        self._ranks = itertools.count()
        self._next_round = 0.0

    @property
    def pending(self) -> int:
        return sum(len(shipment.transfers) for shipment in self._shipments.values())

    def start(self) -> None:
        if self._shipments and time.monotonic() >= self._next_round:
            self._drop_unwanted()
        store, known = self._store, len(self._shipments)
        if store.count([State.STAGING_OUT]) <= known:
            return
        delayed = min(len({transfer.rank for transfer in self._lanes.delayed()}), MOST_DELAYED)
        if known - delayed > IN_FLIGHT // 2:
            return
        found = store.rows("state=? LIMIT ?", State.STAGING_OUT, delayed + IN_FLIGHT)
        rows = [row for row in found if row.id not in self._shipments]
        specs = store.specs(row.id for row in rows)
        for row in rows:
            self._begin(row, decode_payload(specs[row.id][1]).outputs)

    def _drop_unwanted(self) -> None:
        self._next_round = time.monotonic() + ROUNDS
        for row in self._store.rows_by_id(self._shipments).values():
            if not (shipment := self._shipments[row.id]).is_for(row):
                shipment.dropped = True
                self._cancel(shipment)

    def _cancel(self, shipment: _Shipment) -> None:
        for transfer in list(shipment.transfers):
            if not transfer.meter.cancelled:
                self._lanes.cancel(transfer)

    def _begin(self, row: Row, outputs: list[Output]) -> None:
        statement = "SELECT pilot, wall_seconds FROM attempts WHERE payload=? AND number=?"
        pilot, wall = self._store.query(statement, row.id, row.attempt)[0]
        sandbox = self._store.sandbox(pilot, row.id, row.attempt)
        shipment = self._shipments[row.id] = _Shipment(row, wall, next(self._ranks))
        for output in outputs:
            if output.url:
                find = partial(lambda output, _: parcels(sandbox, output), output)
                self._add(shipment, sandbox, output.name, output.url, find).patience = UNSEEN_FOR
        if not shipment.transfers:
            self._add(shipment, sandbox, "", "", lambda _: [])

    def _add(self, shipment: _Shipment, lane: str, name: str, url: str, call: Callable[[Meter], object]) -> Transfer:
        def then(result: object) -> None:
            shipment.transfers.remove(transfer)
            if isinstance(result, list):
                shipment.take(result)
            elif not isinstance(result, StagingError):
                self._written(url)
            elif shipment.error is None:
                shipment.error = f"cannot deliver its output {name!r} to {masked(url)}: {result}"
                shipment.lost = isinstance(result, LostOutputError | UnseenError)
                self._cancel(shipment)
            if not shipment.transfers and self._shipments.get(shipment.row.id) is shipment:
                self._go_on(shipment)

        transfer = Transfer(lane, shipment.rank, call, then)
        shipment.transfers.add(transfer)
        self._lanes.add(transfer)
        return transfer

    def _send(self, parcel: Parcel, meter: Meter) -> None:
        deliver(self._stagers[parcel.url], parcel, self._owner.confirm, meter)

    def _go_on(self, shipment: _Shipment) -> None:
        store = self._store
        row = store.rows("id=?", shipment.row.id)[0]
        if shipment.listing and shipment.parcels and shipment.is_for(row) and not shipment.error:
            shipment.listing = False
            if taken := targets.claim(store, row, (url for url, it in shipment.parcels.items() if it.path)):
                shipment.error = f"cannot deliver its outputs: {taken}"
            else:
                for url, parcel in shipment.parcels.items():
                    self._add(shipment, url, parcel.name, url, partial(self._send, parcel))
                return
        del self._shipments[row.id]
        store.changes += 1
        if not shipment.is_for(row):
            return
        if shipment.error:
            row.undelivered = not shipment.lost
            results.fail(store, row, shipment.error)
        else:
            results.finish(store, row, shipment.wall)
