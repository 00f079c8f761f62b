"""Looking at payloads, and steering them."""

import os
import pty
import subprocess

import pytest
from helpers import gate, until


def test_choosing_payloads(user):
    user("submit", user.payloads({"name": "2", "command": "a"}, {"name": "x", "command": "b"}), "--name", "one")
    user("submit", user.payloads({"name": "x", "command": "c"}), "--name", "two")

    def ids(*words):
        return [row["id"] for row in user.json("list", *words)]

    assert ids("one", 3) == [1, 2, 3]
    assert ids("x", "--campaign", "two") == [3]
    assert ids("name:2") == [1]
    assert ids("id:2") == [2]
    assert "could mean id:1 or id:2" in user("kill", 2, code=2).stderr
    assert "could mean id:2 or id:3" in user("show", "x", code=2).stderr
    assert "no payload or campaign" in user("kill", 1, "y", code=2).stderr
    assert "did you mean `failed`" in user("list", "--state", "faild", code=2).stderr
    assert "say which" in user("kill", code=2).stderr
    assert "no signal" in user("signal", "USR9", 1, code=2).stderr
    assert user.counts() == {"ready": 3}
    user("kill", "one")
    assert ids("--state", "cancelled") == [1, 2]


def test_a_long_list_comes_whole(user):
    user("submit", user.commands(f"echo {n}" for n in range(10_001)))
    assert [row["id"] for row in user.json("list")] == list(range(1, 10_002))
    assert user.shell("bash", "-c", "gapfit list | head -1").stderr == ""


def test_retry_requeues_failures_with_new_needs_and_leaves_the_rest(user):
    user("run", user.commands(["true", "[ $OMP_NUM_THREADS = 2 ]"]), "--slots", 2, code=1)
    assert user.json("retry", 1, 2, "--cores", 2, "--time", "1m") == {"changed": 1, "left_alone": 1}
    user.settings(system="local", cores=2)
    user("launcher", "start", "--foreground", "--until-done")
    assert [row["attempts"] for row in user.json("list")] == [1, 2]
    assert user.json("show", 2)["time"] == 60


def test_retry_lifts_a_pause(user):
    user("run", user.commands(["false"] * 40 + ["true"]), "--slots", 1, code=1)
    user("retry")
    user("launcher", "start", "--foreground", "--until-done", code=1)
    assert user.counts() == {"failed": 40, "finished": 1}


def test_logs_follow_a_payload_to_its_end(user):
    user.background("run", user.commands([f"echo first; {gate()}; echo second >&2"]))
    user.await_count("running", 1)
    logs = user.background("logs", "-f", 1)
    until(lambda: logs.output() == "first\n")
    user.write("go", "")
    assert logs.wait() == 0
    assert logs.output() == "first\nsecond\n"
    assert user.json("logs", 1) == {"stdout": "first\n", "stderr": "second\n"}


def test_names_and_output_cannot_drive_the_terminal(user):
    path = user.payloads({"name": "[red]a\x1b[2J\nb", "command": r"printf '\033]0;x\a' >&2; false"})
    shown = user("run", path, code=1).stderr + user("list").stdout + user("show", 1).stdout
    assert "\x1b" not in shown
    assert shown.count(r"[red]a\x1b[2J\nb") == 3


def test_a_terminal_gets_live_progress(user):
    screen, terminal = pty.openpty()
    argv = ["gapfit", "run", user.commands(["true", gate()])]
    run = subprocess.Popen(argv, cwd=user.folder, env=user.env | {"TERM": "xterm"}, stderr=terminal)
    shown = b""
    while b"1/2" not in shown:
        shown += os.read(screen, 4096)
    user.write("go", "")
    while b"2 finished" not in shown:
        shown += os.read(screen, 4096)
    assert run.wait() == 0


def test_init_and_doctor_with_no_scheduler(user):
    user("init")
    assert "already exists" in user("init", code=2).stderr
    assert [(finding["check"], finding["result"]) for finding in user.json("doctor")][-1] == ("mpi", "ok")
    assert user.json("gaps") == [{"nodes": 1, "seconds": None}]
    user.settings(system="local", mpi_library="libnone.so")
    assert "libnone.so" in user("doctor", code=1).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[batch]\n\nmax_pilot = 3", "gapfit.toml:3: unknown setting `max_pilot`: did you mean `max_pilots`?"),
        ('[batch]\nsystem = "slurm"', "gapfit.toml:2: `budget_node_hours` is required on slurm"),
        ("[batch]\npoll = 30", "gapfit.toml:2: `poll`: 30 is not a duration"),
        ('[batch]\nmode = "backfil"', "did you mean `backfill`"),
        ("[batch]\nbudget_node_hours = nan", "a number of node-hours"),
        ('[batch]\nmax_time = "1m"\nmin_time = "2m"', "gapfit.toml:3: `min_time` is above `max_time`"),
        ('system = "local"', "gapfit.toml:1: `system` is out of place: put it under a line that says [batch]"),
        (
            '[batch]\nsystem = "slurm"\nbudget_node_hours = 1\nsubmit_args = ["-t", "5"]',
            ":4: `submit_args` cannot hold",
        ),
    ],
)
def test_bad_settings_name_their_line_and_change_nothing(user, text, message):
    user.write("gapfit.toml", text)
    assert message in user("run", user.commands(["true"]), code=2).stderr
    assert not (user.folder / ".gapfit").exists()
