"""Signals, kills and timeouts reach a payload's whole tree, and nothing outlives it."""

import contextlib
import os
import resource
import signal
import time

import pytest
from helpers import gate, is_alive, until

LINGER = "sh -c 'trap \"\" TERM; echo $$ >> pids; exec sleep 600'"
# A child, a double fork, a new session, and one that sheds its environment too. All ignore SIGTERM.
SPRAWL = (
    f"{LINGER} & ({LINGER} &); setsid {LINGER} & (setsid env -i {LINGER} &); "
    "until [ $(cat pids | wc -l) -ge 4 ]; do sleep 0.05; done"
)


def sprawl(user):
    until(lambda: len(user.lines("pids")) >= 4)
    return [int(pid) for pid in user.lines("pids")]


def test_what_a_payload_leaves_running_is_gone_before_its_slot_is_reused(user):
    check = "for pid in $(cat pids); do ! kill -0 $pid || exit 1; done"
    user("run", user.commands([SPRAWL, check]), "--slots", 1)


def test_a_neighbours_daemon_is_left_alone(user):
    daemon = f"(setsid {LINGER} &); {gate()}; kill -0 $(cat pids)"
    run = user.background("run", user.commands([daemon, "until [ -s pids ]; do sleep 0.05; done"]), "--slots", 2)
    user.await_count("finished", 1)
    user.write("go", "")
    assert run.wait() == 0


def test_a_timeout_ends_the_whole_tree_and_time_does_not(user):
    payloads = {"command": f"{SPRAWL}; wait", "timeout": "3s"}, {"command": "sleep 1.5", "time": "1s"}
    user("run", user.payloads(*payloads), "--slots", 2, code=1)
    assert [row["error"] for row in user.json("list")] == ["timeout: killed after 3s", None]
    assert not any(map(is_alive, sprawl(user)))


def test_a_payload_that_exits_0_on_its_timeout_has_still_failed(user):
    user("run", user.commands(["trap 'exit 0' TERM; sleep 600 & wait"]), "--timeout", "0.5s", code=1)


def test_kill_ends_the_whole_tree_of_that_payload_alone(user):
    payloads = {"name": "x", "command": f"{SPRAWL}; wait", "retries": 3}, {"name": "y", "command": gate()}
    run = user.background("run", user.payloads(*payloads), "--workers", 2)
    pids = sprawl(user)
    user("kill", "x")
    until(lambda: user.counts() == {"cancelled": 1, "running": 1})
    assert not any(map(is_alive, pids))
    user.write("go", "")
    assert run.wait() == 1
    assert user.counts() == {"cancelled": 1, "finished": 1}


def test_a_signal_reaches_every_process(user):
    listener = "bash -c 'trap \"echo $0 >> heard; exit\" USR1; echo >> ready; while :; do sleep 0.1; done'"
    command = f"trap : USR1; {listener} child & (setsid {listener} daemon &); {gate()}; true"
    run = user.background("run", user.commands([command]))
    until(lambda: len(user.lines("ready")) == 2)
    user.await_count("running", 1)
    assert user.json("signal", "usr1", "--state", "running")["changed"] == 1
    until(lambda: sorted(user.lines("heard")) == ["child", "daemon"])
    user.write("go", "")
    assert run.wait() == 0


@pytest.mark.parametrize("victim", ["worker", "guardian", "mpiexec"])
def test_killing_part_of_a_pilot_leaves_no_process_and_its_payloads_run_again(user, victim):
    first = f"if [ $GAPFIT_ATTEMPT = 1 ]; then echo $PPID > guardian; {SPRAWL}; wait; fi"
    again = "for pid in $(cat pids); do ! kill -0 $pid || exit 1; done"
    run = user.background("run", user.commands([f"{first}; {again}", gate()]), "--workers", 2)
    pids = sprawl(user)
    user.await_count("running", 2)
    [guardian] = [found for found in user.processes() if found.pid == int(user.lines("guardian")[0])]
    mpiexec = next(parent for parent in guardian.parents() if parent.name().startswith("mpiexec"))
    {"guardian": guardian, "worker": guardian.parent(), "mpiexec": mpiexec}[victim].kill()
    until(lambda: not any(map(is_alive, pids)))
    user.await_count("finished", 1)
    user.write("go", "")
    assert run.wait() == 0
    assert [row["attempts"] for row in user.json("list")] == [2, 2]
    assert user.processes() == []


@pytest.mark.parametrize("weapon", ["kill -9 $PPID", "kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); sleep 60"])
def test_a_payload_that_keeps_killing_its_worker_fails_and_its_neighbours_do_not(user, weapon):
    user("run", user.commands(["sleep 0.7", weapon, "sleep 0.7", "sleep 0.1"]), "--slots", 3, code=1)
    rows = user.json("list")
    assert [row["state"] for row in rows] == ["finished", "failed", "finished", "finished"]
    assert "keeps killing its worker" in rows[1]["error"]


def test_a_scheduler_that_signals_every_process_fails_no_payload(user):
    run = user.background("run", user.commands(["echo $$ > pid; [ $GAPFIT_ATTEMPT = 2 ] || exec sleep 600"]))
    user.await_count("running", 1)
    [worker] = user.workers()
    for pid in int(until(lambda: user.lines("pid"))[0]), worker.children()[0].pid, worker.pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert run.wait() == 0


def test_a_pilot_that_cannot_write_its_journal_waits_and_loses_nothing(user):
    commands = [gate(), gate("last"), *(f"echo {n} >> ran" for n in range(9))]
    run = user.background("run", user.commands(commands), "--slots", 2)
    user.await_count("running", 2)
    [worker] = user.workers()
    worker.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))  # as a full disk, for its log too
    user.write("go", "")
    time.sleep(1.5)
    assert "finished" not in user.counts()
    worker.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    user.await_count("finished", 10)
    user.write("last", "")
    assert run.wait() == 0
    assert sorted(map(int, user.lines("ran"))) == list(range(9))
