"""`gapfit run` on this host, with real MPI."""

import os
import stat
from pathlib import Path

import pytest
from helpers import gate, until

from gapfit.launcher.place import Place
from gapfit.launcher.run import Run
from gapfit.launcher.session import Session
from gapfit.launcher.settings import Settings
from gapfit.payload.model import Payload
from gapfit.workspace.submit import submission


@pytest.mark.parametrize("workers", [1, 3])
def test_200_commands_each_run_once_in_a_sandbox_of_their_own(user, workers):
    user("run", user.commands(f"echo {n}; echo {n} >> ran" for n in range(200)), "--workers", workers)
    rows = user.json("list")
    assert [user.stdout(row) for row in rows] == [f"{n}\n" for n in range(200)]
    assert sorted(map(int, user.lines("ran"))) == list(range(200))
    assert {(row["state"], row["exit_code"], row["attempts"]) for row in rows} == {("finished", 0, 1)}
    assert {row["rank"] for row in rows} == set(range(workers))
    assert user.processes() == []


def test_the_workspace_is_private_and_may_have_any_name(user):
    user.env["GAPFIT_DIR"] = "it's a $dir %j?#"
    user("run", user.payloads({"command": "true", "setup": "true"}), "--workers", 2)
    assert stat.S_IMODE((user.folder / user.env["GAPFIT_DIR"]).stat().st_mode) == 0o700


def test_a_payload_gets_its_submitters_environment_less_what_belongs_to_others(user):
    user.env |= {"MINE": "kept", "PBS_JOBID": "7", "PMI_RANK": "3", "PMIX_RANK": "3", "GAPFIT_TOKEN": "secret"}
    user.env |= {"NCPUS": "64", "OMP_NUM_THREADS": "64", "PE_HOSTFILE": "/none", "NSLOTS": "64"}
    user("run", user.payloads({"command": ["env"], "env": {"OWN": "a b"}, "cores": 2}), "--slots", 2, "--workers", 2)
    [row] = user.json("list")
    env = dict(line.split("=", 1) for line in user.stdout(row).splitlines() if "=" in line)
    expected = {"MINE": "kept", "OWN": "a b", "OMP_NUM_THREADS": "2", "GAPFIT_ID": "1", "GAPFIT_ATTEMPT": "1"}
    expected |= {"GAPFIT_SANDBOX": row["sandbox"], "GAPFIT_SUBMIT_DIR": str(user.folder)}
    assert expected.items() <= env.items()
    assert not [name for name in env if name.startswith(("PMI", "PBS", "SLURM", "HYD", "UCX", "GAPFIT_TOKEN"))]
    assert env.keys().isdisjoint({"NCPUS", "PE_HOSTFILE", "NSLOTS"})


def test_accents_survive_a_locale_that_has_none(user):
    user.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    user("run", user.commands(["echo café"]))
    assert user("logs", 1).stdout == "café\n"
    assert r"caf\xe9" in user("list").stdout


def test_how_commands_are_run(user):
    user.write("tools/mine", "#!/bin/sh\necho found\n")
    (user.folder / "tools/mine").chmod(0o755)
    payloads = {
        "list": {"command": ["echo", "$HOME", "a  b"]},
        "path": {"command": ["mine"], "env": {"PATH": f"{user.folder}/tools"}},
        "stdin": {"command": "cat; ls /proc/self/fd | wc -l"},
        "sigpipe": {"command": "yes | head -1; echo ${PIPESTATUS[0]}"},
        "here": {"command": ["pwd"]},
        "cwd": {"command": ["pwd"], "cwd": "tools"},
        "wrapper": {"command": "echo $W", "wrapper": ["env", "W=wrapped"]},
        "huge": {"command": f": {'x' * 1_000_000}; echo big"},
        "init": {"command": "UCX_TLS=self,sm python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.size)'"},
        "mpi": {"command": "mpiexec -n 2 python -c 'from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2'"},
    }
    user("run", user.payloads(*({"name": name, **fields} for name, fields in payloads.items())), "--workers", 2)
    assert {name: user.stdout(row).strip() for name, row in user.by_name().items()} == {
        "list": "$HOME a  b",
        "init": "1",
        "path": "found",
        "stdin": "4",
        "sigpipe": "y\n141",
        "here": str(user.folder),
        "cwd": f"{user.folder}/tools",
        "wrapper": "wrapped",
        "huge": "big",
        "mpi": "",
    }


def test_failures_are_recorded_and_shown_with_the_command_that_reruns_them(user):
    path = user.payloads(
        {"name": "good", "command": "true"},
        {"name": "bad", "command": "echo early >&2; seq 9 >&2; exit 3"},
        {"name": "pipe", "command": "false | cat"},
        {"name": "absent", "command": ["no-such-program"]},
        {"name": "nowhere", "command": "true", "cwd": "missing"},
        {"name": "segv", "command": "ulimit -c 0; kill -SEGV $$"},
    )
    said = user("run", path, "--slots", 2, code=1).stderr
    rows = user.by_name()
    codes = {name: row["exit_code"] for name, row in rows.items()}
    assert codes == {"good": 0, "bad": 3, "pipe": 1, "absent": 127, "nowhere": 127, "segv": 139}
    assert "no-such-program: No such file" in rows["absent"]["error"]
    assert "missing: No such file" in rows["nowhere"]["error"]
    assert "(bad): exit status 3\n    5\n    6\n    7\n    8\n    9\n" in said
    assert "early" not in said
    assert said.endswith("gapfit run work.jsonl --slots 2\n")


def test_retries_each_get_a_fresh_sandbox(user):
    command = 'ls "$GAPFIT_SANDBOX"; touch "$GAPFIT_SANDBOX/left"; [ $GAPFIT_ATTEMPT = 3 ]'
    user("run", user.payloads({"command": command, "retries": 2}, {"command": "false", "retries": 1}), code=1)
    history = user.json("show", 1)["history"]
    assert [attempt["outcome"] for attempt in history] == ["failed", "failed", "succeeded"]
    assert {user.stdout(attempt) for attempt in history} == {"stderr\nstdout\n"}
    assert user.json("show", 2)["attempts"] == 2


def test_priority_then_file_order(user):
    payloads = [{"command": f"echo {n} >> order", "priority": n // 10} for n in range(30)]
    user("run", user.payloads(*payloads), "--slots", 1)
    assert list(map(int, user.lines("order"))) == [*range(20, 30), *range(10, 20), *range(10)]


def test_cores_are_filled_and_never_exceeded(user):
    payloads = [{"command": f"echo {n} >> started; {gate()}", "cores": cores} for n, cores in enumerate([3, 3, 1, 1])]
    run = user.background("run", user.payloads(*payloads), "--slots", 4)
    user.await_count("running", 2)
    assert sorted(until(lambda: len(user.lines("started")) > 1 and user.lines("started"))) == ["0", "2"]
    user.write("go", "")
    assert run.wait() == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_payloads_that_run_together_have_cpus_of_their_own(user, workers):
    command = f"python -c 'import os; print(*os.sched_getaffinity(0))' >> cpus; {gate()}"
    run = user.background("run", user.commands([command] * 2), "--workers", workers, "--slots", 2 // workers)
    until(lambda: len(user.lines("cpus")) == 2)
    user.write("go", "")
    first, second = (set(line.split()) for line in user.lines("cpus"))
    assert first.isdisjoint(second) == (len(os.sched_getaffinity(0)) > 1)
    assert run.wait() == 0


def test_time_and_memory_are_recorded(user):
    code = "import time; a = b'x' * 200_000_000\nwhile time.process_time() < 0.3: pass"
    user("run", user.payloads({"command": ["python", "-c", code]}, {"command": "sleep 0.5"}))
    busy, asleep = user.json("list")
    assert busy["cpu_seconds"] >= 0.29
    assert 200e6 < busy["peak_memory_bytes"] < 300e6
    assert asleep["wall_seconds"] >= 0.5 > asleep["cpu_seconds"]


def test_setup_runs_once_and_its_exports_reach_the_command(user):
    user.write("modules/init/bash", 'module() { false; export LOADED="$2"; }\nfalse\n')
    user.write("conda", "#!/bin/sh\necho 'conda() { export ACTIVE=\"$2\"; }'\n")
    (user.folder / "conda").chmod(0o755)
    user.env |= {"MODULESHOME": f"{user.folder}/modules", "CONDA_EXE": f"{user.folder}/conda"}
    setup = ["echo once >> setups", "module load gcc", "conda activate science", "export TWO=$'a\\nb'"]
    payloads = [{"command": 'echo $LOADED $ACTIVE "$TWO"', "setup": setup}] * 6 + [{"command": "echo $LOADED"}]
    user("run", user.payloads(*payloads), "--slots", 3)
    assert [user.stdout(row) for row in user.json("list")] == ["gcc science a\nb\n"] * 6 + ["\n"]
    assert user.lines("setups") == ["once"]


def test_a_setup_that_fails_fails_its_payloads_with_its_output(user):
    payloads = [{"command": "touch ran", "setup": "ls /nowhere\nexport A=1"}, {"command": "true"}]
    assert "/nowhere" in user("run", user.payloads(*payloads), code=1).stderr
    assert [row["error"] for row in user.json("list")] == ["its setup failed: exit status 2", None]
    assert not (user.folder / "ran").exists()


def test_a_payload_that_fits_no_worker_waits_and_the_run_says_why(user):
    path = user.payloads({"command": "true", "cores": 3}, {"command": "true"})
    assert "needs 3 cores, but a worker has at most 2" in user("run", path, "--slots", 2, code=1).stderr
    assert user.counts() == {"ready": 1, "finished": 1}


def test_a_campaign_that_fails_from_the_start_pauses_until_told_to_go_on(user):
    path = user.commands(["false"] * 150 + ["true"] * 50)
    assert "is paused" in user("run", path, "--slots", 2, code=1).stderr
    assert 20 <= user.counts()["failed"] <= 24
    assert "is paused" in user("why").stdout
    user("run", path, "--slots", 2, "--keep-going", code=1)
    assert user.counts() == {"failed": 150, "finished": 50}


def test_a_campaign_with_one_early_success_does_not_pause(user):
    user("run", user.commands(["true"] + ["false"] * 60), "--slots", 1, code=1)
    assert user.counts() == {"finished": 1, "failed": 60}


def test_a_pilot_that_cannot_start_ends_the_run_with_the_cause(user):
    user.settings(system="local", mpi_launcher=["env", "--", "sh", "-c", 'shift; exec "$@"'])
    said = user("run", user.commands(["true"]), "--workers", 2, code=1).stderr
    assert "expected 2 ranks, but this MPI world has 1" in said
    assert user.counts() == {"ready": 1}


def test_two_runs_share_a_workspace_and_either_may_end_first(user):
    first = user.background("run", user.commands([gate("one")], "a.txt"), "--slots", 1)
    user.await_count("running", 1)
    second = user.background("run", user.commands([gate("two"), "true", "true"], "b.txt"), "--slots", 1)
    user.await_count("running", 2)
    user.write("one", "")
    assert first.wait() == 0
    user.write("two", "")
    assert second.wait() == 0
    assert [row["attempts"] for row in user.json("list")] == [1] * 4


def test_json_is_alone_on_standard_output_and_a_pipe_can_be_the_file(user):
    assert user.json("run", "-", stdin="echo hi\n")["payloads"]["finished"] == 1
    assert user.json("run", "-", stdin="echo hi\n")["submitted"]["kept"] == 1
    assert Path(user.json("list")[0]["sandbox"]).is_absolute()


def test_a_pilot_that_never_starts_ends_the_run_with_its_log(user, monkeypatch):
    monkeypatch.setattr("gapfit.launcher.place.BOOT_LIMIT", 1)
    settings = Settings(setup="echo waiting for a node; cat; exit")
    with Session(user.folder) as session:
        run = Run(session, settings, Place([1]))
        run.submit(submission([Payload("true")], "-", "work"))
        [reason] = run.follow("work", lambda _: None).reasons
    assert "did not start in 1 s: waiting for a node" in reason
