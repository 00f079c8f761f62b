"""The SQLite file: its tables, and how it passes from one owner to the next.

It lives in `store/<number>/`, named after the lease of its last owner. If that owner is sure to be gone, the next
renames the folder. If it may only be paused, the next works on a copy, which the first cannot reach when it wakes.
"""

import os
import shutil
import sqlite3
import time
from pathlib import Path
from urllib.parse import quote

from gapfit.payload.errors import GapfitError
from gapfit.workspace.lease import Lease, newest_in

FORMAT = 1
_FILE, _LOG = "gapfit.db", "gapfit.db-wal"
_TABLES = """
CREATE TABLE ledger (id INTEGER PRIMARY KEY, body BLOB);
CREATE TABLE campaigns (id INTEGER PRIMARY KEY, body BLOB);
CREATE TABLE pilots (id INTEGER PRIMARY KEY, done INTEGER, body BLOB);
CREATE INDEX open_pilots ON pilots (id) WHERE NOT done;
CREATE TABLE origins (id INTEGER PRIMARY KEY, body BLOB UNIQUE);
CREATE TABLE shapes (
    id INTEGER PRIMARY KEY, campaign, priority, cores, time, removed, grace, cut,
    gpus, memory, ranks, nodes, hosts, room, untimed
);
CREATE TABLE counts (state, pilot, shape, count, PRIMARY KEY (state, pilot, shape)) WITHOUT ROWID;
CREATE TABLE specs (id INTEGER PRIMARY KEY, campaign, key, origin, spec, UNIQUE (campaign, key));
CREATE TABLE payloads (
    id INTEGER PRIMARY KEY, state, pilot, shape, stages_in, stages_out,
    retries, turn, attempt, crashes, lone_crashes, company, undelivered, killed, superseded, error, resume_in, spent
);
CREATE INDEX payloads_by_state ON payloads (state, pilot, shape);
CREATE TABLE attempts (
    payload, number, pilot, host, rank, started, outcome, wall_seconds, cpu_seconds, peak_memory_bytes,
    exit_code, error, cores, PRIMARY KEY (payload, number)
) WITHOUT ROWID;
CREATE TABLE ranks (payload, attempt, hosts, pids, exits, PRIMARY KEY (payload, attempt)) WITHOUT ROWID;
CREATE TABLE resumptions (payload, attempt, sandbox, PRIMARY KEY (payload, attempt)) WITHOUT ROWID;
CREATE TABLE pins (payload, copy, PRIMARY KEY (payload, copy)) WITHOUT ROWID;
CREATE TABLE targets (target, payload, PRIMARY KEY (target, payload)) WITHOUT ROWID;
CREATE INDEX targets_by_payload ON targets (payload);
CREATE TABLE holdings (
    payload INTEGER PRIMARY KEY, seen, since, staged DEFAULT 0, stage, stage_since, told, told_at,
    rests_until DEFAULT 0, refusals DEFAULT 0, verdict, result, litter, ticket
);
CREATE TABLE samples (time PRIMARY KEY, others, pilots, idle, cause) WITHOUT ROWID;
CREATE TABLE outbox (pilot, offset, frame);
CREATE TABLE replies (request TEXT PRIMARY KEY, time, reply);
"""


def _connect(folder: Path) -> sqlite3.Connection:
    # The lease is the only lock. In exclusive mode the write-ahead log needs no shared memory.
    connection = sqlite3.connect(f"file:{quote(str(folder / _FILE))}?vfs=unix-none", uri=True)
    connection.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA synchronous=NORMAL; PRAGMA temp_store=MEMORY")
    return connection


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    return {entry.name: (entry.stat().st_size, entry.stat().st_mtime_ns) for entry in os.scandir(folder)}


def _checked_copy(source: Path, draft: Path) -> None:
    """The old owner can still finish one commit, so copy until the files held still."""
    for _ in range(10):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            before = _versions(source)
            shutil.copytree(source, draft)
            if _versions(source) == before:
                break
        except FileNotFoundError, shutil.Error:
            pass
        time.sleep(0.2)
    else:
        raise GapfitError(f"cannot take over the store in {source}: its last owner is still writing to it")
    connection = _connect(draft)
    verdict = connection.execute("PRAGMA quick_check").fetchone()[0]
    connection.close()
    if verdict != "ok":
        raise GapfitError(f"the store in {source} is damaged: {verdict}")
    _sync(draft / _FILE)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _take_over(stores: Path, lease: Lease) -> Path:
    ours = stores / str(lease.number)
    last = newest_in(stores)
    lease.confirm()
    if not last:
        ours.mkdir()
    elif lease.is_over(last):
        os.rename(stores / str(last), ours)
    else:
        _checked_copy(stores / str(last), draft := stores / f"{lease.number}.draft")
        os.rename(draft, ours)
        _sync(stores)
    lease.confirm()
    for name in os.listdir(stores):
        if (number := name.removesuffix(".draft")).isdigit() and int(number) < lease.number:
            shutil.rmtree(stores / name, ignore_errors=True)
    lease.prune()
    return ours


class Database:
    def __init__(self, stores: Path, lease: Lease | None) -> None:
        """Without a lease it is empty and in memory, to answer questions about a workspace that is not there."""
        folder = _take_over(stores, lease) if lease else None
        self.connection = _connect(folder) if folder else sqlite3.connect(":memory:")
        version = self.connection.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            self.connection.close()
            raise GapfitError(f"{stores.parent} was written by a newer gapfit (format {version}): upgrade gapfit")
        if not version:
            self.connection.execute("PRAGMA journal_mode=WAL")
            self.connection.executescript(f"BEGIN; {_TABLES} PRAGMA user_version={FORMAT}; COMMIT")
        self._log = os.open(folder / _LOG, os.O_RDONLY) if folder else None

    def commit(self, *, sync: bool) -> None:
        """What came from a journal can be read again after a power cut, and needs no sync."""
        self.connection.commit()
        if sync and self._log is not None:
            os.fdatasync(self._log)

    def close(self) -> None:
        self.connection.close()
        if self._log is not None:
            os.close(self._log)
