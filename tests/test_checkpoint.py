"""Payloads that save on a signal, and resume."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, gate, until

from gapfit.payload.errors import InputError
from gapfit.payload.model import Checkpoint
from gapfit.payload.reader import read_payloads

# Takes a while to save, and then exits with 0. It notes each start in the submit directory.
SAVER = f"""
cd "$GAPFIT_SANDBOX"
trap 'trap "" USR1 TERM; sleep 0.5; echo saving; echo saved >> state; exit 0' USR1 TERM
echo "attempt $GAPFIT_ATTEMPT"
echo "$GAPFIT_SANDBOX" >> "$GAPFIT_SUBMIT_DIR/starts"
{gate()}
"""
SAVE = 'bash "$GAPFIT_SUBMIT_DIR/saver.sh"'


def start(user, *payloads, **settings):
    """A local launcher, with these checkpoint payloads running."""
    user.write("saver.sh", SAVER)
    user.settings(system="local", cores=len(payloads), **settings)
    user("submit", user.payloads(*({"command": SAVE, "checkpoint": True} | payload for payload in payloads)))
    user("launcher", "start")
    starts(user, len(payloads))


def starts(user, count):
    until(lambda: len(user.lines("starts")) >= count)
    return user.lines("starts")


def outcomes(user, number=1):
    return [attempt["outcome"] for attempt in user.json("show", number)["history"]]


def state(sandbox):
    return Path(sandbox, "state").read_text().split()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("true", Checkpoint(signal.SIGUSR1, 30)),
        ("false", None),
        ('{ signal = "sigterm" }', Checkpoint(signal.SIGTERM, 30)),
        ('{ signal = 2, grace = "2m" }', Checkpoint(signal.SIGINT, 120)),
        ('{ signal = "USR3" }', "there is no signal 'USR3'"),
        ('{ signal = "KILL" }', "no program can save on SIGKILL"),
        ("{ grace = 30 }", "write it with a unit"),
        ('{ grase = "30s" }', "unknown field `grase`.*grace"),
        ('"USR1"', "expected true, false or a table"),
    ],
)
def test_the_field(tmp_path, written, meant):
    (path := tmp_path / "work.toml").write_text(f'[[payload]]\ncommand = "true"\ncheckpoint = {written}\n')
    if isinstance(meant, str):
        with pytest.raises(InputError, match=f"work.toml:3: `checkpoint`: .*{meant}"):
            list(read_payloads(str(path)))
    else:
        assert next(read_payloads(str(path))).checkpoint == meant


def test_the_example_counts_right_however_it_is_cut(user):
    shutil.copytree(ROOT / "examples/checkpoint", user.folder, dirs_exist_ok=True)
    user.settings(system="local", cores=1, max_time="8s")
    user("submit", "primes.toml")
    user("launcher", "start")
    until(lambda: user("logs", "primes").stdout)
    user("launcher", "stop", "--cancel")
    assert user.counts() == {"ready": 1}
    user("run", "primes.toml")
    assert user.lines("count.txt") == ["50847534"]
    said = [line.split() for line in user("logs", "primes").stdout.splitlines()]
    saves = [int(at) for word, _, at in said if word == "saved"]
    assert saves
    assert [int(at) for word, _, at in said if word == "starting"] == [2, *saves]


def test_it_resumes_in_its_sandbox_with_its_files_as_it_left_them(user):
    user.write("state", "input\n")
    # The shell dies of the signal and `tee` would, but the child must still save, and be heard.
    command = f"{SAVE} | tee -a copy; echo went on >> state"
    start(user, {"command": command, "inputs": ["state"], "outputs": [{"name": "state", "url": "result"}]})
    user("launcher", "stop", "--cancel")
    os.remove(user.folder / "state")
    user.write("go", "")
    user("run", "work.jsonl", "--slots", 1)
    assert user.lines("result") == ["input", "saved", "went on"]
    assert outcomes(user) == ["saved", "succeeded"]
    assert user("logs", 1).stdout == "attempt 1\nsaving\nattempt 2\n"
    shown = [attempt["sandbox"] for attempt in user.json("show", 1)["history"]]
    assert user.lines("starts") == shown == [user.json("list")[0]["sandbox"]] * 2


def test_it_saves_once_before_each_deadline(user):
    start(user, {"checkpoint": {"grace": "2s"}}, max_time="6s")
    sandbox = starts(user, 3)[0]
    user.write("go", "")
    user("wait")
    history = user.json("show", 1)["history"]
    assert [attempt["outcome"] for attempt in history[:2]] == ["saved", "saved"]
    assert len({attempt["pilot"] for attempt in history}) == len(history)
    assert state(sandbox)[:2] == ["saved", "saved"]


def test_one_that_does_not_save_is_not_called_saved_but_resumes_too(user):
    wait = f'echo "$GAPFIT_SANDBOX" >> starts; {gate()}'
    stubborn = {"command": f"trap : USR1; {wait}", "checkpoint": {"grace": "1s"}}
    start(user, stubborn, {"command": wait})
    user("launcher", "stop", "--cancel")
    user.write("go", "")
    user("run", "work.jsonl")
    first, second = (user.json("show", number)["history"] for number in (1, 2))
    assert "killed when its grace was over" in first[0]["error"]
    assert "does not handle its checkpoint's signal" in second[0]["error"]
    assert outcomes(user, 1) == outcomes(user, 2) == ["cut", "succeeded"]
    assert len(set(user.lines("starts"))) == 2


def test_a_kill_does_not_wait_for_the_grace(user):
    start(user, {"command": f"trap 'echo >> starts' USR1; echo >> starts; {gate()}", "checkpoint": {"grace": "1h"}})
    user.await_count("running", 1)
    user("signal", "USR1", 1)
    starts(user, 2)
    user("kill", 1)
    assert (user.counts(), outcomes(user)) == ({"cancelled": 1}, ["cut"])


@pytest.mark.parametrize("blow", ["SIGTERM to all", "SIGKILL to the worker"])
def test_it_saves_and_resumes_when_its_pilot_is_lost(user, blow):
    start(user, {"command": f"{SAVE}; true"})
    user.await_count("running", 1)
    [worker] = user.workers()
    if blow == "SIGKILL to the worker":
        worker.kill()
    else:
        for process in [*worker.children(recursive=True)[::-1], worker]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    first, second = starts(user, 2)
    assert (first, state(first)) == (second, ["saved"])
    user.write("go", "")
    user("wait")
    assert outcomes(user) == ["lost", "succeeded"]


def test_what_starts_afresh(user):
    fails = f'{SAVE}; [ "$GAPFIT_ATTEMPT" != 2 ]'
    names = "fails", "changed", "retried", "purged", "rescheduled"
    payloads = {name: {"name": name, "command": SAVE, "checkpoint": True} for name in names}
    payloads["fails"] |= {"command": fails, "retries": 1}
    start(user, *payloads.values())
    user("launcher", "stop", "--cancel")
    user("kill", "retried")
    user("retry", "retried")
    shutil.rmtree(user.by_name()["purged"]["sandbox"])
    payloads["changed"]["command"] += "; true"
    payloads["rescheduled"] |= {"checkpoint": {"grace": "5s"}, "priority": 1}
    user.write("go", "")
    user("run", user.payloads(*payloads.values()))
    rows = user.by_name()
    assert [name for name in names if Path(rows[name]["sandbox"], "state").exists()] == ["rescheduled"]
    assert outcomes(user, "fails") == ["saved", "failed", "succeeded"]


def test_its_own_signal_from_the_user_is_a_checkpoint_and_its_timeout_counts_all_attempts(user):
    start(user, {"timeout": "8s"})
    user.await_count("running", 1)
    time.sleep(2)
    user("signal", "USR1", 1)
    user("wait", code=1)
    saved, failed = user.json("show", 1)["history"]
    assert (saved["outcome"], saved["exit_code"], failed["error"]) == ("saved", 0, "timeout: killed after 8s")
    assert saved["sandbox"] == failed["sandbox"]
    assert failed["wall_seconds"] < 8


@pytest.mark.parametrize("way", ["stop --cancel", "run", "run --slots 1"])
def test_a_stop_waits_for_the_whole_grace(user, way):
    def impatient(*arguments):
        """gapfit, with no patience but the grace."""
        limits = "from gapfit.launcher import daemon, place, run; daemon._STOP_LIMIT = place._STOP_LIMIT = 0"
        return user.patched(f"{limits}; run._WIND_DOWN = 0", *arguments)

    command = f"trap 'echo >> starts; {gate()}; exit' USR1; echo >> starts; {gate('never')}"
    payload = {"command": command, "checkpoint": {"grace": "1h"}}
    if way == "stop --cancel":
        start(user, payload)
        stopper = impatient("launcher", *way.split())
    else:
        user.settings(system="local", cores=1)
        stopper = impatient(*way.split(), user.payloads(payload))
        starts(user, 1)
        stopper.send_signal(signal.SIGINT)
    starts(user, 2)
    until(lambda: "up to 1h for checkpoints" in stopper.output())
    assert (user.counts(), stopper.poll()) == ({"running": 1}, None)
    user.write("go", "")
    assert stopper.wait() == (0 if way == "stop --cancel" else 130)
    assert outcomes(user) == ["saved"]
