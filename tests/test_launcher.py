"""The daemon, on the local back end."""

import os
import signal

import pytest
from helpers import assert_each_ran_once, gate, is_alive, until


@pytest.fixture
def busy(user):
    """A launcher with two payloads running and six waiting."""
    user.settings(system="local", cores=2)
    user("submit", user.commands(f"echo {n} >> ran; {gate()}" for n in range(8)))
    user("launcher", "start")
    user.await_count("running", 2)
    return user


def test_a_second_start_says_where_the_first_is(busy):
    assert f"already running, as pid {busy.launcher_pid()}" in busy("launcher", "start").stdout


def test_launchers_that_start_together_leave_one(user):
    starts = [user.background("launcher", "start", "--foreground") for _ in range(4)]
    until(lambda: [start.poll() for start in starts].count(0) == 3)
    assert user.launcher_pid() == next(start.pid for start in starts if start.poll() is None)


def test_a_result_that_arrives_while_the_launcher_is_dead_is_kept(busy):
    os.kill(pid := busy.launcher_pid(), signal.SIGKILL)
    until(lambda: not is_alive(pid))
    assert "The launcher is dead" in busy("status").stdout
    busy.write("go", "")
    until(lambda: len(busy.lines("ran")) == 4)
    busy.await_count("finished", 4)
    busy("launcher", "start")
    busy("wait")
    assert_each_ran_once(busy, 8)


def test_a_new_launcher_adopts_a_live_pilot(busy):
    busy("launcher", "stop")
    assert busy.json("status")["launcher"]["state"] == "stopped"
    busy("launcher", "start")
    busy.write("go", "")
    busy("wait")
    assert_each_ran_once(busy, 8)
    assert {row["pilot"] for row in busy.json("list")} == {1}


def test_wait_says_when_the_launcher_is_dead_and_does_not_hang(user):
    user("launcher", "start")
    os.kill(user.launcher_pid(), signal.SIGKILL)
    user("submit", user.commands(["true"]))
    assert "The launcher is dead" in user("wait", code=1).stderr


def test_kill_reaches_a_pilot_with_no_launcher(busy):
    busy("launcher", "stop")
    busy("kill", "--all")
    until(lambda: busy.counts() == {"cancelled": 8})


@pytest.mark.parametrize("alive", [True, False])
def test_stop_with_cancel_ends_pilots_and_uses_no_retry(busy, alive):
    if not alive:
        busy("launcher", "stop")
    busy("launcher", "stop", "--cancel")
    assert busy.counts() == {"ready": 8}
    until(lambda: not busy.processes())


def test_drain_lets_running_payloads_finish_and_starts_no_more(busy):
    pid = busy.launcher_pid()
    busy("launcher", "drain")
    until(lambda: busy.counts() == {"running": 2, "ready": 6})
    busy.write("go", "")
    until(lambda: not is_alive(pid))
    assert busy.counts() == {"finished": 2, "ready": 6}


def test_a_running_pilot_is_topped_up_and_urgent_work_goes_first(user):
    user.settings(system="local", cores=1)
    user("submit", user.commands([f"trap 'exit 0' USR1; touch armed; {gate()}"] + ["echo plain >> order"] * 5))
    user("launcher", "start")
    until((user.folder / "armed").exists)
    user.await_count("running", 1)
    user("submit", user.commands(["echo urgent >> order"], "urgent.txt"), "--priority", 1)
    until(lambda: user.json("show", 7)["state"] == "assigned")
    user("signal", "USR1", 1)  # which follows the urgent payload through the inbox
    user("wait")
    assert user.lines("order")[0] == "urgent"
    assert {row["pilot"] for row in user.json("list")} == {1}
    until(lambda: not user.workers())


def test_run_goes_through_a_live_launcher_and_ends_when_that_is_stopped(user):
    user.settings(system="local")
    user("launcher", "start")
    pid = user.launcher_pid()
    user("run", user.commands(["true"]))
    assert user.launcher_pid() == pid
    run = user.background("run", user.commands([gate()]))
    user.await_count("running", 1)
    user("launcher", "stop", "--cancel")
    assert run.wait() == 1
    assert "The launcher was stopped" in run.output()


def test_a_launcher_takes_over_from_a_run_without_disturbing_it(user):
    run = user.background("run", user.commands([gate(), "true", "true", "true"]), "--slots", 1)
    user.await_count("running", 1)
    user("launcher", "start")
    user.write("go", "")
    assert run.wait() == 0
    assert {(row["pilot"], row["attempts"]) for row in user.json("list")} == {(1, 1)}


def test_a_payload_that_outlasts_the_longest_pilot_fails_with_the_reason(user):
    user.settings(system="local", cores=1, max_time="6s")
    payloads = {"command": "sleep 600", "setup": "sleep 2"}, {"command": "true", "time": "1h"}, {"command": "true"}
    said = user("run", user.payloads(*payloads), code=1).stderr
    assert [row["state"] for row in user.json("list")] == ["failed", "ready", "finished"]
    assert "outlasts the longest pilot allowed" in said
    assert "needs 1h, but a pilot can give it at most 4.5s" in said
    assert user.processes() == []


def test_a_payload_that_its_pilots_end_cut_short_runs_again_without_a_retry(user):
    user.settings(system="local", cores=1, max_time="8s")
    user("run", user.commands(["sleep 4", "sleep 4"]))
    assert [attempt["outcome"] for attempt in user.json("show", 2)["history"]] == ["expired", "succeeded"]


def test_the_budget_is_hard_and_survives_a_restart(user):
    user.settings(system="local", cores=1, min_time="3s", max_time="4s", budget_node_hours=9 / 3600)
    user("submit", user.commands(["sleep 1"] * 30), "--time", "1s")
    assert "budget" in user("launcher", "start", "--foreground", "--until-done", code=1).stdout
    before = user.json("status")
    assert 0 < before["payloads"]["finished"] <= 9
    assert before["node_hours_spent"] <= 9 / 3600
    user("launcher", "start", "--foreground", "--until-done", code=1)
    assert user.json("status")["pilots"] == before["pilots"]


def test_wait_is_not_fooled_by_a_payload_that_is_in_another_state_at_each_look(user):
    user("submit", user.commands(["true"]))
    restless = """
import itertools
from gapfit.payload.states import State
from gapfit.workspace import client, requests
real = client.Workspace.call
states = itertools.chain([State.RUNNING] + [State.READY] * 4, itertools.repeat(State.FINISHED))
def call(self, request):
    return dict.fromkeys(State, 0) | {next(states): 1} if isinstance(request, requests.Count) else real(self, request)
client.Workspace.call = call"""
    waiting = user.patched(restless, "wait")
    assert waiting.wait() == 0
    assert "1 finished" in waiting.output()
