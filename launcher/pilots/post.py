"""Orders on their way to pilots' inboxes.

A frame is committed to the store, with its place in the inbox, before it is written there. So whoever writes it,
be it this owner, the next, or one that was replaced while it was paused, writes the same bytes to the same place.
"""

import os
from collections import defaultdict

import msgspec

from gapfit.launcher.pilots.demand import footprint, needs, time_left
from gapfit.payload.files import Input
from gapfit.payload.model import decode_payload
from gapfit.payload.states import State
from gapfit.pilot import records, spool
from gapfit.workspace.needs import Need
from gapfit.workspace.records import Pilot, Row
from gapfit.workspace.store import Store


def _asks(need: Need, pilot: Pilot) -> tuple[int, int, int, int]:
    """An assignment's ranks, nodes, GPUs and memory."""
    return need.ranks, need.nodes or int(need.hosts == need.ranks == 1), need.gpus, need.kept(pilot.node_sizes)


class Post:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pending: defaultdict[int, list[records.Order]] = defaultdict(list)
        self._sealed: list[tuple[int, int, bytes]] = store.query("SELECT * FROM outbox")
        self._defined: defaultdict[int, set[int]] = defaultdict(set)
        self._recalling: list[tuple[int, dict[int, int]]] = []
        # Payloads, with their turns, whose recall is now in the inbox of a pilot that had not said Hello.
        self.recalled: list[tuple[int, dict[int, int]]] = []

    def open(self, pilot: Pilot) -> None:
        """Have its folder and files made."""
        self._pending[pilot.id] = []

    def close(self, pilot: Pilot) -> None:
        """If it is alive after all, or starts late, it must do nothing."""
        self._defined.pop(pilot.id, None)
        self.send(pilot, records.Stop())

    def send(self, pilot: Pilot, order: records.Order) -> None:
        self._pending[pilot.id].append(order)

    def assign(self, pilot: Pilot, rows: list[Row], staged: dict[int, list[Input]] | None = None) -> None:
        """`staged` replaces each one's inputs with the places from which the pilot is to copy them."""
        store, assignments = self._store, []
        specs, defined = store.specs(row.id for row in rows), self._defined[pilot.id]
        left = time_left(pilot)
        shapes = {number: store.shapes[number] for number in {row.shape for row in rows}}
        times = {number: needs(store, shape, pilot, left) for number, shape in shapes.items()}
        sizes = {number: _asks(footprint(store, shape), pilot) for number, shape in shapes.items()}
        for row in rows:
            origin, spec = specs[row.id]
            if origin not in defined:
                defined.add(origin)
                self.send(pilot, records.Define(origin, msgspec.Raw(store.origin(origin))))
            if staged:
                spec = msgspec.msgpack.encode(msgspec.structs.replace(decode_payload(spec), inputs=staged[row.id]))
            shape = store.shapes[row.shape]
            row.turn += 1
            terms = row.id, row.turn, row.attempt + 1, shape.priority, shape.cores, times[row.shape], row.company
            resumes = row.resume_in and f"{store.root}/{row.resume_in}"
            saving = shape.grace, resumes, row.spent
            assignments.append(records.Assignment(*terms, origin, msgspec.Raw(spec), *saving, *sizes[row.shape]))
            store.note_sandbox(row)
            store.move(row, State.ASSIGNED, pilot=pilot.id)
        self.send(pilot, records.Assign(assignments))

    def recall(self, pilot: Pilot, rows: list[Row], *, kill: bool = False) -> None:
        self.send(pilot, (records.Kill if kill else records.Recall)([row.id for row in rows]))
        if not pilot.hosts:
            self._recalling.append((pilot.id, {row.id: row.turn for row in rows}))

    def forward(self) -> None:
        """Send what operations have asked for."""
        store, groups = self._store, defaultdict(list)
        for order in store.orders:
            groups[order.kind, order.pilot, order.signal].append(order.payload)
        store.orders.clear()
        for (kind, number, signal), ids in groups.items():
            if kind == "signal":
                self.send(store.pilot(number), records.Signal(ids, signal))
            else:
                self.recall(store.pilot(number), list(store.rows_by_id(ids).values()), kill=kind == "kill")

    def seal(self) -> bool:
        """Put pending orders into the transaction. Returns whether there were any."""
        sealed = bool(self._pending)
        while self._pending:
            number, orders = self._pending.popitem()
            pilot, frame = self._store.pilot(number), spool.frame(orders)
            self._store.query("INSERT INTO outbox VALUES (?,?,?)", number, pilot.inbox_size, frame)
            self._sealed.append((number, pilot.inbox_size, frame))
            pilot.inbox_size += len(frame)
            self._store.save(pilot)
        return sealed

    def deliver(self) -> None:
        for number, offset, frame in self._sealed:
            folder = self._store.pilot_folder(number)
            if not offset or not os.path.isdir(folder):
                os.makedirs(folder, exist_ok=True)
                for name in (spool.INBOX, spool.JOURNAL):
                    open(f"{folder}/{name}", "ab").close()
            spool.write_at(f"{folder}/{spool.INBOX}", offset, frame, sync=True)
        if self._sealed:
            self._store.query("DELETE FROM outbox")
            self._sealed.clear()
        self.recalled += self._recalling
        self._recalling.clear()
