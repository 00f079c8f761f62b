"""Running a file again."""

import signal
from collections import Counter

import pytest
from helpers import gate, until

from gapfit.launcher.session import Session
from gapfit.workspace.requests import Kill, Selection


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_after_an_interruption_the_same_command_repeats_nothing_that_was_recorded(user, number, workers):
    path = user.commands(f"echo {n} >> ran; {gate() if n >= 100 else ':'}" for n in range(200))
    command = "run", path, "--workers", workers, "--slots", 1
    run = user.background(*command)
    user.await_count("finished", 50)
    until(lambda: max(map(int, user.lines("ran"))) >= 100)
    recorded = [row["id"] - 1 for row in user.json("list", "--state", "finished")]
    run.send_signal(number)
    assert run.wait() == (130 if number == signal.SIGINT else -9)
    until(lambda: not user.processes())
    user.write("go", "")
    user(*command)
    ran = Counter(map(int, user.lines("ran")))
    assert user.counts() == {"finished": 200}
    assert len(ran) == 200
    assert {ran[n] for n in recorded} == {1}


def test_killing_the_run_and_its_whole_pilot_at_once_loses_nothing(user):
    command = "run", user.commands(["echo a >> ran", f"echo b >> ran; {gate()}"]), "--slots", 1
    user.background(*command)
    until(lambda: user.counts() == {"finished": 1, "running": 1})
    for process in [*user.workers(), *user.processes("gapfit.pilot.guardian")]:
        process.suspend()  # so that none has a last word
    user.clean_up()
    user.write("go", "")
    user(*command)
    assert user.lines("ran").count("a") == 1
    assert [attempt["outcome"] for attempt in user.json("show", 2)["history"]] == ["lost", "succeeded"]


def test_only_new_changed_and_failed_payloads_run(user):
    def payload(word, **fields):
        return {"command": f"echo {word} >> ran", **fields}

    flaky = {"command": "echo flaky >> ran; [ -e mended ]"}
    user("run", user.payloads(payload("a"), payload("a"), payload("b", name="b"), flaky, {"command": "typo"}), code=1)
    user.write("ran", "")
    user.write("mended", "")
    path = user.payloads(flaky, payload("a", time="5m"), payload("B", name="b"), payload("a"), payload("a"))
    assert "1 new, 1 changed, 1 not yet finished, 2 already finished" in user("run", path).stderr
    assert sorted(user.lines("ran")) == ["B", "a", "flaky"]
    assert user.json("retry")["changed"] == 0  # the typo has left the file


def test_a_removed_payload_is_cancelled_and_can_come_back(user):
    user("submit", user.commands(["echo 1", "echo 2"]))
    assert user.json("submit", user.commands(["echo 2"]))["cancelled"] == 1
    assert [row["state"] for row in user.json("list")] == ["cancelled", "ready"]
    user("run", user.commands(["echo 1", "echo 2"]))
    assert user.counts() == {"finished": 2}


def test_a_campaign_is_known_by_its_name_else_by_its_path(user):
    user("submit", user.commands(["true"], "a/work.txt"))
    user("submit", user.commands(["true"], "b/work.txt"))
    user("submit", "./a/../a/work.txt")
    user("submit", "a/work.txt", "--name", "mine")
    user("submit", "b/work.txt", "--name", "mine")
    assert [row["campaign"] for row in user.json("list")] == ["work.txt", "work.txt-2", "mine"]
    assert [row["id"] for row in user.json("list", "b/work.txt")] == [2]


def test_a_running_payload_that_changes_is_replaced_without_overlap(user):
    user.settings(system="local", cores=2)
    user("submit", user.payloads({"name": "x", "command": "echo $$ > pid; sleep 600"}))
    user("launcher", "start")
    until(lambda: user.lines("pid"))
    user("submit", user.payloads({"name": "x", "command": "! kill -0 $(cat pid)"}))
    user("wait")
    assert [attempt["outcome"] for attempt in user.json("show", "x")["history"]] == ["killed", "succeeded"]


def test_a_result_of_the_old_command_is_never_taken_for_the_new_one(user):
    user.settings(system="local", cores=1)
    user("submit", user.payloads({"name": "x", "command": f"{gate()}; touch ended"}))
    user("launcher", "start")
    user.await_count("running", 1)
    [worker] = user.workers()
    worker.suspend()
    user.write("go", "")
    until((user.folder / "ended").exists)
    user("submit", path := user.payloads({"name": "x", "command": "touch new"}))
    Session(user.folder / ".gapfit").call(Kill(Selection(["x"])))
    worker.resume()
    user.await_count("cancelled", 1)
    user("run", path)
    assert (user.folder / "new").exists()


def test_a_payload_can_change_and_leave_the_file_while_it_waits_to_stage_out(user):
    user.settings(system="local", cores=1)
    user("submit", user.payloads({"name": "x", "command": f"{gate()}; touch o", "outputs": {"name": "o", "url": "o"}}))
    user("launcher", "start")
    user.await_count("running", 1)
    user("launcher", "stop")
    user.write("go", "")
    user.await_count("staging-out", 1)
    user("submit", user.payloads({"name": "x", "command": "true"}))
    user("submit", path := user.payloads({"name": "y", "command": "true"}))
    user("run", path)
    user.await_count("cancelled", 1)
    assert not (user.folder / "o").exists()
