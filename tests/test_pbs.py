"""A real OpenPBS, as a user who is not root. These need PBS_EXEC."""

import time
from collections import defaultdict

import pytest
from helpers import gate, until
from pbs_cluster import epoch

from gapfit.payload.units import parse_duration

pytestmark = pytest.mark.xdist_group("installed")


def held(count):
    return (f"echo {n} >> ran; {gate().replace('0.1', '1')}" for n in range(count))


def hosts(job):
    return [part.partition("/")[0] for part in job["exec_host"].split("+")]


def end(job):
    return epoch(job["stime"]) + parse_duration(job["Resource_List"]["walltime"])


def test_backfill_fills_the_staircase_and_does_not_move_the_big_job(pbs):
    user, big = pbs.user, pbs.staircase_scene()
    planned = pbs.planned(big)
    user.env["TZ"] = "NZST-12"
    pbs.configure()
    gaps = user.json("gaps")
    assert [gap["nodes"] for gap in gaps] == [4, 3, 1]
    assert 240 < gaps[0]["seconds"] <= 300
    assert gaps[1]["seconds"] == pytest.approx(epoch(planned["start_time"]) - time.time(), abs=30)
    assert gaps[2]["seconds"] is None

    run = user.background("run", user.commands(held(40)))
    user.await_count("running", 16)
    pilots = pbs.pilots("R")
    assert sorted(map(hosts, pilots)) == [["n5", "n6"], ["n7"], ["n8"]]
    assert {pilot["Priority"] for pilot in pilots} == {-1024}
    assert not any("TEST_FOLDER" in pilot["Variable_List"] for pilot in pilots)
    time.sleep(6)  # a pass of the scheduler
    assert pbs.planned(big) == planned
    user.write("go", "")
    assert run.wait() == 0
    assert sorted(map(int, user.lines("ran"))) == list(range(40))
    ranks = defaultdict(set)
    for row in user.json("list"):
        ranks[row["pilot"]].add((row["rank"], row["host"]))
    assert {(0, "n5"), (1, "n6")} in ranks.values()
    until(lambda: not pbs.pilots())


def test_nodes_are_given_back_to_a_waiting_job_but_not_to_a_held_one(pbs):
    user = pbs.user
    pbs.qmgr("set server max_run='[u:bob=0]'", undo="unset server max_run")
    pbs.configure(max_nodes=2)
    run = user.background("run", user.commands(held(32)))
    user.await_count("running", 32)
    big = pbs.occupy("6:ncpus=4", 30, "-h", running=False)
    capped = pbs.occupy("1:ncpus=4", 30, running=False)
    until(lambda: "comment" in pbs.job(capped))
    time.sleep(5)
    assert len(pbs.pilots("R")) == len(pbs.pilots("QRF")) == 4, run.output()
    pbs.other.shell("qdel", capped)
    pbs.qmgr("unset server max_run")

    pbs.other.shell("qrls", big)
    pbs.await_running(big)
    assert len(pbs.pilots("R")) == 1
    user.write("go", "")
    assert run.wait() == 0
    assert user.counts() == {"finished": 32}
    assert sorted(row["attempts"] for row in user.json("list")) == [1] * 8 + [2] * 24


def test_a_pilot_is_trimmed_to_the_start_that_a_new_job_would_have_had(pbs):
    user = pbs.user
    first = pbs.occupy("6:ncpus=4", 20)
    pbs.configure()
    run = user.background("run", user.commands(held(8)))
    user.await_count("running", 8)
    big, due = pbs.occupy("8:ncpus=4", 30, running=False), end(pbs.job(first))
    until(lambda: epoch(pbs.planned(big)["start_time"]) == due)
    assert [due - 60 < end(pilot) <= due for pilot in pbs.pilots("RF")] == [True]
    user.write("go", "")
    assert run.wait() == 0
    assert {row["attempts"] for row in user.json("list")} == {1}


def test_where_nothing_is_planned_gapfit_warns_and_makes_its_own_estimate(pbs):
    user = pbs.user
    pbs.strict_ordering("false")
    pbs.undo.callback(pbs.strict_ordering, "true")
    first, big = pbs.occupy("4:ncpus=4", 10), pbs.occupy("6:ncpus=4", 30, running=False)
    until(lambda: "comment" in pbs.job(big))
    pbs.configure()
    four, two = user.json("gaps")
    assert (four["nodes"], two) == (4, {"nodes": 2, "seconds": None})
    assert four["seconds"] == pytest.approx(end(pbs.job(first)) - time.time(), abs=30)
    assert "strict_ordering is off" in user("doctor", "--no-pilot").stdout
    run = user.background("run", user.commands(held(16)))
    user.await_count("running", 16)
    assert sum(len(hosts(pilot)) for pilot in pbs.pilots("R") if end(pilot) > end(pbs.job(first))) == 2
    pbs.other.shell("qdel", first)
    pbs.await_running(big)
    user.write("go", "")
    assert run.wait() == 0


def test_where_jobs_are_hidden_the_scheduler_shrinks_pilots_and_they_learn_their_end(pbs):
    user, first = pbs.user, pbs.occupy("6:ncpus=4", 10)
    planned = pbs.planned(big := pbs.occupy("8:ncpus=4", 30, running=False))
    pbs.qmgr("set server query_other_jobs=false", undo="set server query_other_jobs=true")
    pbs.configure()
    assert user.json("gaps") == [{"nodes": 2, "seconds": None}]
    assert "query_other_jobs" in user("doctor", "--no-pilot").stdout
    run = user.background("run", user.commands(held(8)))
    user.await_count("running", 8)
    (pilot,) = pbs.pilots("R")
    assert end(pilot) == pytest.approx(due := end(pbs.job(first)), abs=2)
    assert {float(worker.cmdline()[-1]) for worker in pbs.workers()} == {end(pilot)}
    assert epoch(pbs.planned(big)["start_time"]) == pytest.approx(due, abs=2) == epoch(planned["start_time"])
    user.write("go", "")
    assert run.wait() == 0


def test_a_pilot_that_is_preempted_costs_its_payloads_no_retry(pbs):
    user = pbs.user
    pbs.qmgr("create queue urgent queue_type=e,enabled=true,started=true,priority=200", undo="delete queue urgent")
    pbs.undo.callback(pbs.qmgr, "unset sched preempt_order")
    pbs.configure(**{"yield": False})
    run = user.background("run", user.commands(held(4)))
    for attempt, order in enumerate("DS", 1):  # by deletion, then by suspension
        until(lambda attempt=attempt: len(user.lines("ran")) == 4 * attempt)
        pbs.qmgr(f"set sched preempt_order={order}")
        urgent = pbs.occupy("8:ncpus=4", 5, "-q", "urgent")
        until(lambda: user.counts() == {"ready": 4} and not pbs.pilots())
        pbs.other.shell("qdel", urgent)
    user.write("go", "")
    assert run.wait() == 0
    assert "pilot 1: its job ended as preempted" in run.output()
    assert {(row["attempts"], row["pilot"]) for row in user.json("list")} == {(3, 3)}


def test_run_inside_an_allocation_uses_every_node_and_only_what_was_granted(pbs):
    user = pbs.user
    clean = "! env | grep ^PBS_ && [ $OMP_NUM_THREADS = 1 ] || exit"
    user.payloads(*({"command": f"{clean}; {it}"} for it in held(12)), {"command": "true", "time": "1h"})
    script = f"cd {user.folder}; PATH={user.env['PATH']}:$PATH; gapfit run work.jsonl >out 2>&1; touch ended"
    shape = "select=2:ncpus=2:mpiprocs=2+1:ncpus=3,place=scatter,walltime=5:00"
    user.shell("qsub", "-f", "-l", shape, stdin=script)
    user.await_count("running", 7)
    running = sorted(row["host"] for row in user.json("list", "--state", "running"))
    assert running == ["n1", "n1", "n2", "n2", "n3", "n3", "n3"]
    user.write("go", "")
    until((user.folder / "ended").exists)
    assert user.counts() == {"finished": 12, "ready": 1}
    assert "needs 1h" in " ".join(user.lines("out"))


def test_init_chooses_a_queue_mode_that_works_within_the_queues_limits(pbs):
    user = pbs.user
    limits = "resources_max.walltime=1:00:00,resources_max.nodect=2"
    pbs.qmgr(f"set queue workq {limits}", undo="unset queue workq resources_max")
    pbs.occupy("2:ncpus=1", 30, place="scatter")
    assert "since pbs answers" in user("run", user.commands(held(6)), code=2).stderr
    user("init")
    assert {'system = "pbs"', 'queue = "workq"'} <= set(user.lines("gapfit.toml"))
    assert {finding["check"]: finding["result"] for finding in user.json("doctor")}["pilot"] == "ok"
    user.env["GAPFIT_DIR"] = "odd: $name, 'x'"
    user.shell("tee", "-a", "gapfit.toml", stdin='account = "a b"\nmemory = "1GiB"\n')
    run = user.background("run", "work.txt")
    user.await_count("running", 6)
    asked = {(it["Account_Name"], *map(it["Resource_List"].get, ("select", "walltime"))) for it in pbs.pilots("R")}
    assert asked == {("a b", f"{nodes}:ncpus=2:mem=1024mb:mpiprocs=1", "01:00:00") for nodes in (1, 2)}
    user.write("go", "")
    assert run.wait() == 0


def test_gaps_count_only_hosts_that_the_settings_and_the_queue_allow(pbs):
    user = pbs.user
    pbs.qmgr("create resource model type=string,flag=h", undo="delete resource model")
    pbs.qmgr("set node n1,n2,n3 resources_available.model=fast", undo="unset node n1,n2,n3 resources_available.model")
    pbs.qmgr("create queue own queue_type=e,enabled=true,started=true", undo="delete queue own")
    pbs.qmgr("set node n7 queue=own", undo="unset node n7 queue")
    pbs.qmgr("set node n8 state=offline", undo="set node n8 state-=offline")
    pbs.occupy("ncpus=1:host=n1", 10, place="free")

    def nodes(**settings):
        pbs.configure(**settings)
        return user.json("gaps")[0]["nodes"]

    assert nodes() == 5
    assert nodes(cores=3) == 6
    assert nodes(submit_args=["-l", "select=model=fast"]) == 2
    assert nodes(submit_args=["-qown"]) == 1


def test_a_server_that_restarts_and_keeps_no_history_loses_no_pilot(pbs):
    user = pbs.user
    pbs.qmgr("set server job_history_enable=false", undo="set server job_history_enable=true")
    pbs.configure()
    run = user.background("run", user.commands(held(8)))
    user.await_count("running", 8)
    with pbs.down():
        until(lambda: "cannot connect" in user("status").stdout)
    until(lambda: user.json("status")["launcher"]["error"] is None)
    user.write("go", "")
    assert run.wait() == 0
    assert {(row["attempts"], row["pilot"]) for row in user.json("list")} == {(1, 1)}
