"""Groups, from a payload file to their processes and back."""

import os
import shutil

import pytest
from helpers import ROOT, gate, is_alive, until

NOTE_PID = 'echo $$ > "$GAPFIT_SUBMIT_DIR/pid$GAPFIT_RANK"'
TWO_NODES = "--workers", 2, "--slots", 2


def build_heat(user):
    shutil.copytree(ROOT / "examples/mpi", user.folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    user.shell("mpicc", "heat.c", "-o", "heat")


def heat_lines(steps):
    """What the example must print, worked out on one undivided rod."""
    rod = [1.0 + cell // 16 for cell in range(64)]
    for _ in range(steps):
        around = zip([rod[0], *rod], rod, [*rod[1:], rod[-1]], strict=False)
        rod = [here + (left - 2 * here + right) / 4 for left, here, right in around]
    return [f"rank {n} of 4 holds {sum(rod[16 * n : 16 * n + 16]):.3f} of 160.000" for n in range(4)]


def printed(user, row):
    return sorted(user.stdout(row).splitlines())


def pids(user, ranks):
    until(lambda: all(user.lines(f"pid{rank}") for rank in range(ranks)))
    return [int(user.lines(f"pid{rank}")[0]) for rank in range(ranks)]


def test_the_mpi_example(user):
    build_heat(user)
    user("run", "heat.toml", *TWO_NODES)
    rows = user.by_name()
    assert [printed(user, rows[f"heat-{steps}"]) for steps in (10, 20)] == [heat_lines(10), heat_lines(20)]


def test_a_group_is_shown_signalled_and_killed(user):
    command = f"trap 'echo $GAPFIT_RANK >> signalled' USR2; trap '' TERM; {NOTE_PID}; {gate()}"
    run = user.background("run", user.commands([command]), "--ranks", 4, *TWO_NODES)
    started = pids(user, 4)
    until(lambda: [rank["pid"] for rank in user.json("list")[0]["processes"]] == started)
    assert f"pid {started[3]} on {user.json('list')[0]['host']}" in user("show", 1).stdout
    user("signal", "USR2", 1)
    until(lambda: sorted(user.lines("signalled")) == list("0123"))
    user("kill", 1)
    assert run.wait() == 1
    assert user.counts() == {"cancelled": 1}
    assert not any(map(is_alive, started))


def test_a_group_ends_whole_at_its_timeout_or_when_a_rank_fails(user):
    slow = {"name": "slow", "command": "echo $$; exec sleep 600", "timeout": "2s"}
    parts = [{"command": "exec sleep 600", "ranks": 3}, {"command": "exit 7"}]
    user("run", user.payloads(slow | {"ranks": 4}, {"name": "bad", "parts": parts, "retries": 1}), *TWO_NODES, code=1)
    rows = user.by_name()
    assert user.counts() == {"failed": 2}
    assert "timeout" in rows["slow"]["error"] or "timed out" in rows["slow"]["error"]
    assert (rows["bad"]["exit_code"], rows["bad"]["attempts"], rows["bad"]["processes"][3]["exit_code"]) == (7, 2, 7)
    assert "rank 3" in rows["bad"]["error"]
    assert user.processes("600") == []


def test_every_rank_saves_and_the_group_resumes_in_its_sandbox(user):
    state = '"$GAPFIT_SANDBOX/state$GAPFIT_RANK"'
    # The last rank is the slowest to save, so the others' exits must not end it.
    command = f"cat {state} && exit; trap 'sleep 0.$((3 * GAPFIT_RANK)); echo saved $GAPFIT_RANK > {state}; exit' USR1"
    user.payloads({"command": f"{command}; {NOTE_PID}; {gate()}", "ranks": 4, "checkpoint": True})
    run = user.background("run", "work.jsonl", *TWO_NODES)
    pids(user, 4)
    run.terminate()
    run.wait()
    user.write("go", "")
    user("run", "work.jsonl", *TWO_NODES)
    shown = user.json("show", 1)
    assert [attempt["outcome"] for attempt in shown["history"]] == ["saved", "succeeded"]
    assert printed(user, shown) == [f"saved {rank}" for rank in range(4)]


def test_a_wide_payload_starts_while_narrow_ones_still_wait(user):
    turn = 'until [ -e "turn$GAPFIT_ID" ] || [ -e go ]; do sleep 0.1; done'
    narrow = [{"command": turn}] * 40
    user.settings(system="local", cores=4)
    user("submit", user.payloads(*narrow))
    user("launcher", "start")
    user.await_count("running", 4)
    first = user.json("list", "--state", "running")
    user("submit", user.payloads({"name": "wide", "command": "true", "ranks": 4}, name="wide.jsonl"))
    until(lambda: user.json("show", "wide")["state"] == "assigned")
    assert "room for 4 ranks at once, each with 1 core: 1 payload" in user("why", "wide").stdout
    user("signal", "CONT", first[0]["id"])  # a round trip, so that the pilot has the wide one by now
    for row in first:
        user.write(f"turn{row['id']}", "")
        until(lambda row=row: user.json("show", row["id"])["state"] == "finished")
    until(lambda: user.json("show", "wide")["state"] == "finished")
    assert user.counts()["finished"] == 5


def test_logs_gathers_the_streams_that_ranks_wrote_by_themselves(user):
    command = "echo out $GAPFIT_RANK; echo err $GAPFIT_RANK >&2"
    user("run", user.payloads({"command": command, "ranks": 3, "streams": "local"}), *TWO_NODES)
    assert user.json("logs", 1) == {"stdout": "out 0\nout 1\nout 2\n", "stderr": "err 0\nerr 1\nerr 2\n"}


def test_a_group_that_cannot_fit_says_why_and_the_rest_run(user):
    done = user("run", user.payloads({"command": "true", "nodes": 3}, {"command": "true"}), *TWO_NODES, code=1)
    assert "needs 3 nodes, but a pilot has at most 2" in done.stdout + done.stderr
    assert user.counts() == {"ready": 1, "finished": 1}


@pytest.mark.xdist_group("installed")
def test_on_slurm_one_pilot_runs_an_mpi_program_a_mixed_group_and_single_cores_at_once(cluster):
    user = cluster.user
    build_heat(user)
    cluster.occupy("--exclusive", "-w", "n[3-8]", "-t", "60")
    cluster.configure()
    user.write("hold", f'touch "here.$GAPFIT_ID.$GAPFIT_RANK"; {gate()}; exec "$@"')
    parts = [{"command": ["/bin/echo", "ocean"]}, {"command": ["/usr/bin/printenv", "GAPFIT_RANK"]}]
    groups = {"name": "mpi", "command": ["./heat", "5"], "ranks": 4, "nodes": 2}, {"name": "mixed", "parts": parts}
    user.payloads(*groups, {"command": "true"}, {"command": "true"})
    run = user.background("run", "work.jsonl", "--wrapper", "bash hold")
    until(lambda: len(list(user.folder.glob("here.*"))) == 8)
    assert cluster.pilots("RUNNING", "%N") == ["n[1-2]"]
    user.write("go", "")
    assert run.wait() == 0
    rows = user.by_name()
    assert printed(user, rows["mpi"]) == heat_lines(5)
    assert [rank["host"] for rank in rows["mpi"]["processes"]] in (["n1", "n1", "n2", "n2"], ["n2", "n2", "n1", "n1"])
    assert f"{rows['mpi']['host']}+1" in user("list", "mpi").stdout
    assert printed(user, rows["mixed"]) == ["1", "ocean"]
    assert [(row["pilot"], row["attempts"]) for row in user.json("list")] == [(1, 1)] * 4


@pytest.mark.xdist_group("installed")
def test_on_slurm_our_narrow_pilots_make_way_for_a_wide_payload(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-w", "n[4-8]", "-t", "60")
    cluster.configure()
    user("submit", user.commands([f"{gate()}; sleep 2"] * 500))
    user("launcher", "start")
    user.await_count("running", 12)
    assert len(cluster.pilots("RUNNING")) > 1
    user("submit", user.payloads({"name": "wide", "command": "hostname", "nodes": 3}, name="wide.jsonl"))
    until(lambda: "make room for one of 3 nodes" in user("why", "wide").stdout)
    user.write("go", "")
    user("wait", "wide")
    assert printed(user, user.by_name()["wide"]) == ["n1", "n2", "n3"]
    assert user.counts()["finished"] < 500
    assert max(row["attempts"] for row in user.json("list")) == 1


def test_a_pilot_has_no_file_in_shared_memory_that_a_kill_could_leave_behind(user):
    user.background("run", user.commands([gate()]), *TWO_NODES)
    user.await_count("running", 1)
    mapped = {part.path for process in user.workers() for part in process.memory_maps()}
    files = [path.removesuffix(" (deleted)") for path in mapped if path.startswith("/dev/shm/mpich_")]
    assert files
    until(lambda: not any(map(os.path.exists, files)))
