"""One owner at a time, and no harm from one that was replaced."""

import hashlib
import os
import signal
import sqlite3
import time

import pytest
from helpers import gate, is_alive, until

from gapfit.launcher.session import Session
from gapfit.payload.model import Payload
from gapfit.workspace.lease import TIMEOUT, DeposedError, Lease, Role
from gapfit.workspace.requests import Kill, Retry, Selection, Status
from gapfit.workspace.submit import submission


def age_leases(root):
    """As if the owner had been silent for long enough, which saves waiting for it."""
    for path in (root / "lease").iterdir():
        os.utime(path, (time.time() - TIMEOUT - 1,) * 2)


def fingerprint(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.parent.name != "lease")
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def test_a_lease_has_one_holder_until_it_is_released(tmp_path):
    first = Lease.claim(tmp_path, Role.RUN)
    assert Lease.claim(tmp_path, Role.LAUNCHER) == first.holder
    first.release()
    second = Lease.claim(tmp_path, Role.COMMAND)
    second.confirm()
    assert second.is_over(first.number)
    with pytest.raises(DeposedError):
        first.confirm()
    second.release()


def test_a_replaced_owner_can_commit_and_it_changes_nothing(tmp_path):
    with Session(tmp_path) as old:
        old.create()
        old.keep(Role.RUN)
        old.call(submission([Payload("true")] * 3, "-", "work"))
        age_leases(tmp_path)
        Session(tmp_path).call(Kill(Selection(["1"])))
        with pytest.raises(DeposedError):
            old.owner.step(Kill(Selection(["2", "3"])))
        old.drop()
    payloads = Session(tmp_path).call(Status()).payloads
    assert (payloads["cancelled"], payloads["ready"]) == (1, 2)


def test_a_request_that_comes_twice_takes_effect_once(tmp_path):
    with Session(tmp_path) as session:
        session.create()
        session.keep(Role.RUN)
        session.call(submission([Payload("true")], "-", "work"))
        first = session.owner.step(Kill(Selection()), "same-id")
        session.call(Retry(Selection(["1"])))
        assert session.owner.step(Kill(Selection()), "same-id") == first
        assert session.call(Status()).payloads["ready"] == 1


def test_a_launcher_that_is_stopped_replaced_and_woken_changes_nothing(user):
    root = user.folder / ".gapfit"
    user.settings(system="local", cores=2)
    user("submit", user.commands(f"echo {n} >> ran; {gate()}" for n in range(8)))
    user("launcher", "start")
    user.await_count("running", 2)
    os.kill(old := user.launcher_pid(), signal.SIGSTOP)
    user("launcher", "start")  # waits out the real heartbeat
    assert user.launcher_pid() != old
    user.write("go", "")
    user("wait")
    user("submit", user.commands(["true"], "late.txt"), "--cores", 99)
    user("launcher", "stop")
    until(lambda: not user.workers())
    user("status")
    before = fingerprint(root)
    os.kill(old, signal.SIGCONT)
    until(lambda: not is_alive(old))
    after = fingerprint(root)
    assert [path.name for path in before | after if before.get(path) != after.get(path)] == ["launcher.log"]
    assert sorted(map(int, user.lines("ran"))) == list(range(8))
    assert user.counts() == {"finished": 8, "ready": 1}


def test_commands_at_the_same_time_lose_nothing(user):
    submits = [user.background("submit", user.commands(["true"] * 50, f"{n}.txt")) for n in range(8)]
    assert [submit.wait() for submit in submits] == [0] * 8
    assert user.counts() == {"ready": 400}


def test_a_workspace_from_a_newer_release_is_refused_untouched(user):
    user("submit", user.commands(["true"]))
    [path] = user.folder.glob(".gapfit/store/*/gapfit.db")
    connection = sqlite3.connect(path)
    connection.execute("PRAGMA user_version=99")
    connection.close()
    before = path.read_bytes()
    assert "newer gapfit" in user("status", code=1).stderr
    assert next(user.folder.glob(".gapfit/store/*/gapfit.db")).read_bytes() == before
