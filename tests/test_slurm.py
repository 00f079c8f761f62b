"""A real Slurm, as a user who is not root. Faults are made by scripts in front of its real commands."""

import os
import signal
import time
from collections import defaultdict

import pytest
from helpers import assert_each_ran_once, gate, held, is_alive, until

pytestmark = pytest.mark.xdist_group("installed")


def test_backfill_fills_the_staircase_and_does_not_move_the_big_job(cluster):
    user, big = cluster.user, cluster.staircase_scene()
    planned = cluster.field(big, "%S")
    cluster.configure()
    gaps = user.json("gaps")
    assert [gap["nodes"] for gap in gaps] == [4, 3, 1]
    assert 240 < gaps[0]["seconds"] <= 300
    assert gaps[1]["seconds"] == pytest.approx(int(planned) - time.time(), abs=30)
    assert gaps[2]["seconds"] is None

    run = user.background("run", user.commands(held(40)))
    user.await_count("running", 16)
    assert sorted(cluster.pilots("RUNNING", "%N")) == ["n7", "n8", "n[5-6]"]
    assert all(name.startswith("gapfit-") for name in cluster.pilots(code="%j"))
    assert set(cluster.pilots(code="%Q")) == {"1"}
    time.sleep(5)  # two passes of the backfill scheduler
    assert cluster.field(big, "%S") == planned
    assert "no more nodes are free" in user("why").stdout
    user.write("go", "")
    assert run.wait() == 0
    assert_each_ran_once(user, 40)
    ranks = defaultdict(set)
    for row in user.json("list"):
        ranks[row["pilot"]].add((row["rank"], row["host"]))
    assert {(0, "n5"), (1, "n6")} in ranks.values()
    until(lambda: not cluster.pilots())


def test_a_payload_goes_only_to_a_gap_that_holds_it(cluster):
    user = cluster.user
    cluster.staircase_scene()
    cluster.configure()
    user("run", user.payloads(*[{"command": "sleep 0.5", "time": "1h"}] * 12))
    assert {row["host"] for row in user.json("list")} == {"n7"}
    assert len(cluster.pilots("all")) == 1


def test_gaps_count_only_nodes_that_the_settings_allow(cluster):
    user = cluster.user
    cluster.root.shell("scontrol", "update", "nodename=n[1-3]", "availablefeatures=fast,big")
    cluster.root.shell("scontrol", "update", "nodename=n8", "state=drain", "reason=test")
    cluster.occupy("-w", "n1", "-c", "1")

    def nodes(**settings):
        cluster.configure(**settings)
        return user.json("gaps")[0]["nodes"]

    assert nodes() == 6
    assert nodes(cores=3) == 7
    assert nodes(submit_args=["-C", "fast&big"]) == 2
    assert nodes(submit_args=["--constraint=slow|big", "-x", "n2"]) == 1
    cluster.configure(queue="bacth")
    assert "gapfit.toml:6: Slurm has no partition 'bacth': did you mean `batch`?" in user("gaps", code=2).stderr


@pytest.mark.parametrize("launcher", [[], ["srun", "--mpi=pmi2"]])
def test_run_inside_an_allocation_uses_every_node_and_only_what_was_granted(cluster, launcher):
    user = cluster.user
    cluster.configure(mpi_launcher=launcher)
    user.commands(f"! env | grep ^SLURM && {command}" for command in held(12))
    user.shell("sbatch", "-N", "3", "--ntasks-per-node", "2", "-t", "5", "--wrap", "gapfit run work.txt && touch ok")
    until(lambda: len(user.lines("ran")) == 6)
    user.await_count("running", 6)
    assert sorted(row["host"] for row in user.json("list", "--state", "running")) == sorted(["n1", "n2", "n3"] * 2)
    user.write("go", "")
    until((user.folder / "ok").exists)
    assert_each_ran_once(user, 12)
    assert len(cluster.pilots("all")) == 1


def test_run_inside_an_allocation_starts_only_what_fits_its_time(cluster):
    user = cluster.user
    user.payloads({"command": "true", "time": "10m"}, {"command": "true", "time": "1m"})
    user.shell("sbatch", "--wait", "-o", "out", "-t", "5", "--wrap", "gapfit run work.jsonl", code=1)
    assert [row["state"] for row in user.json("list")] == ["ready", "finished"]
    assert "needs 10m" in " ".join(user.lines("out"))


def test_on_a_login_node_with_shared_nodes_init_chooses_a_queue_mode_that_works(cluster):
    user = cluster.user
    cluster.occupy("-N", "8", "--ntasks-per-node", "1", "-t", "30")
    user.commands(held(10))
    refusal = user("run", "work.txt", code=2).stderr
    assert "gapfit init" in refusal
    assert "--slots" in refusal
    user.settings(queue="batch")
    assert 'system = "slurm"' in user("run", "work.txt", code=2).stderr
    (user.folder / "gapfit.toml").unlink()
    user("init")
    assert any(line.startswith('mode = "queue"') for line in user.lines("gapfit.toml"))
    assert {finding["check"]: finding["result"] for finding in user.json("doctor")}["pilot"] == "ok"
    run = user.background("run", "work.txt", "--dir", "odd %j $name")
    user.env["GAPFIT_DIR"] = "odd %j $name"
    user.await_count("running", 10)
    assert sum(map(int, cluster.pilots(code="%C"))) == 10
    user.write("go", "")
    assert run.wait() == 0
    assert (user.folder / "odd %j $name/pilots/1/log").exists()


def test_a_killed_launcher_loses_no_result_and_its_successor_adopts_its_pilots(cluster):
    user = cluster.user
    cluster.configure(max_pilots=2, max_nodes=2)
    user("submit", user.commands(held(48)))
    user("launcher", "start")
    user.await_count("running", 16)
    jobs = cluster.pilots()
    os.kill(pid := user.launcher_pid(), signal.SIGKILL)
    until(lambda: not is_alive(pid))
    user.write("go", "")
    user.await_count("finished", 16)
    assert user.json("status")["launcher"]["state"] == "dead"
    user("launcher", "start")
    user("wait")
    assert_each_ran_once(user, 48)
    assert cluster.pilots("all") == jobs


@pytest.mark.parametrize("blow", ["kill a worker", "scancel"])
def test_the_payloads_of_a_lost_pilot_run_again_and_use_no_retry(cluster, blow):
    user = cluster.user
    cluster.configure()
    run = user.background("run", user.commands([f"setsid sleep 600 & {gate()}"] * 8))
    until(lambda: len(user.processes("600")) == 8)
    user.await_count("running", 8)
    first = user.processes("600")
    if blow == "scancel":
        user.shell("scancel", *cluster.pilots())
    else:
        user.workers()[-1].kill()
    until(lambda: not any(is_alive(process.pid) for process in first))
    user.write("go", "")
    assert run.wait() == 0
    assert {(row["attempts"], row["pilot"]) for row in user.json("list")} == {(2, 2)}
    until(lambda: not user.processes())


def test_a_pilot_that_does_not_start_is_cancelled_and_refitted(cluster):
    user = cluster.user
    cluster.configure(start_timeout="3s")
    cluster.wrap("sbatch", '[ -e ~/once ] && exec $real "$@"; touch ~/once; exec $real --begin=now+1hour "$@"')
    assert "did not start within 3s" in user("run", user.commands(["true"])).stderr
    assert cluster.pilots("all", "%T")[0] == "CANCELLED"


def test_a_pilot_shrinks_if_its_gap_did_while_it_was_prepared(cluster):
    user = cluster.user
    cluster.configure(max_pilots=1)
    # Only the first reading of the gaps sees the busy nodes as free.
    cluster.occupy("--exclusive", "-N", "6", "-t", "30")
    cluster.wrap("squeue", 'case "$*" in *--me*) echo >> ~/surveys;; esac; exec $real "$@"')
    cluster.wrap("sinfo", '$real "$@" | if [ "$(cat ~/surveys | wc -l)" = 1 ]; then sed s/alloc/idle/; else cat; fi')
    assert "2 nodes for 12h, shrunk from 8 nodes" in user("run", user.commands(["true"] * 64)).stderr


def test_a_running_pilot_takes_the_work_of_one_that_is_still_queued(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-N", "7", "-t", "30")
    cluster.configure(mode="queue", max_nodes=1)
    run = user.background("run", user.commands(held(16)))
    user.await_count("running", 4)
    until(lambda: len(cluster.pilots("PENDING")) == 3)
    user("kill", 16)
    user.write("go", "")
    assert run.wait() == 1
    assert sorted(map(int, user.lines("ran"))) == list(range(15))
    assert {row["pilot"] for row in user.json("list", "--state", "finished")} == {1}
    until(lambda: not cluster.pilots())


def test_a_submission_that_seemed_to_fail_is_adopted_and_not_repeated(cluster):
    user = cluster.user
    cluster.configure()
    cluster.wrap("sbatch", '$real "$@" >/dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1')
    user("run", user.commands(["sleep 3"]))
    assert len(cluster.pilots("all")) == 1


def test_a_refusal_ends_the_run_with_the_schedulers_words(cluster):
    user = cluster.user
    cluster.configure(submit_args=["--licenses=none"])
    assert "Invalid license specification" in user("run", user.commands(["true"]), code=1).stderr


def test_pilots_that_keep_failing_are_reported_with_their_log(cluster):
    user = cluster.user
    cluster.configure(setup="no-such-command")
    assert "no-such-command: command not found" in user("run", user.commands(["true"]), code=1).stderr
    assert len(cluster.pilots("all")) == 3
    assert user.counts() == {"ready": 1}


def test_while_the_controller_is_down_nothing_is_dropped_or_doubled(cluster):
    user = cluster.user
    cluster.configure()
    run = user.background("run", user.commands(held(4)))
    user.await_count("running", 4)
    cluster.testbed("ctld", "down")
    until(lambda: "Unable to contact" in user("status").stdout)
    cluster.testbed("ctld", "up")
    until(lambda: user.json("status")["launcher"]["error"] is None)
    user.write("go", "")
    assert run.wait() == 0
    assert_each_ran_once(user, 4)
    assert len(cluster.pilots("all")) == 1


def test_an_idle_launcher_and_its_status_leave_the_scheduler_alone(cluster):
    user = cluster.user
    cluster.configure()
    for program in ("squeue", "sinfo", "scontrol"):
        cluster.wrap(program, 'echo "$*" >> ~/calls; exec $real "$@"')
    user("launcher", "start")
    user("run", user.commands(["true"]))
    until(lambda: not cluster.pilots())
    time.sleep(3)
    calls = user.lines("calls")
    assert user.json("status")["launcher"]["gaps"]
    user("why")
    time.sleep(3)
    assert user.lines("calls") == calls


def test_the_budget_counts_live_pilots_in_full_and_stop_can_cancel_them(cluster):
    user = cluster.user
    cluster.configure(budget_node_hours=0.1, min_time="2m")
    user("submit", user.commands(held(100)))
    user("launcher", "start")
    user.await_count("running", 12)
    user("launcher", "stop")
    user("launcher", "start")
    until(lambda: "budget" in user("why").stdout)
    assert cluster.pilots("all", "%D %l") == ["3 2:00"]
    user("launcher", "stop", "--cancel")
    assert user.counts() == {"ready": 100}
    assert 0 < user.json("status")["node_hours_spent"] < 0.1
    until(lambda: not cluster.pilots())


def test_wide_payloads_get_more_nodes_though_single_cores_are_free(cluster):
    user = cluster.user
    cluster.configure(max_nodes=4, max_queued=1)
    run = user.background("run", user.commands(held(5)), "--cores", 3)
    user.await_count("running", 5)
    user.write("go", "")
    assert run.wait() == 0


def test_a_run_here_does_not_wait_for_a_batch_pilot_that_nobody_watches(cluster):
    user = cluster.user
    cluster.configure(submit_args=["--hold"])
    user("submit", user.commands(["true"]))
    user("launcher", "start")
    until(cluster.pilots)
    user("launcher", "stop")
    assert "gapfit launcher stop --cancel" in user("run", "work.txt", "--slots", 1, code=1).stderr
    user("launcher", "stop", "--cancel")
    user("run", "work.txt", "--slots", 1)


def test_run_under_salloc_uses_every_node(cluster):
    user = cluster.user
    user.shell("salloc", "-N", "2", "-t", "5", "gapfit", "run", user.commands(["sleep 0.3"] * 8))
    assert {row["host"] for row in user.json("list")} == {"n1", "n2"}


def test_a_lost_pilot_is_replaced_without_waiting_for_the_next_poll(cluster):
    user = cluster.user
    cluster.configure(poll="1h")
    run = user.background("run", user.commands(["[ $GAPFIT_ATTEMPT = 2 ] || sleep 600"]))
    user.await_count("running", 1)
    user.shell("scancel", *cluster.pilots())
    assert run.wait() == 0
