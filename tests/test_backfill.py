"""Pilots and another user's jobs, on a real Slurm."""

import time

import pytest
from helpers import gate, until

pytestmark = pytest.mark.xdist_group("installed")


def fill(cluster, payloads, **settings):
    """Start a launcher, and wait until each of so many payloads has a node of its own."""
    cluster.configure(**settings)
    cluster.user("submit", cluster.user.commands([gate()] * payloads), "--cores", 4)
    cluster.user("launcher", "start")
    cluster.user.await_count("running", payloads)


def await_polls(cluster, count=4):
    """Until the launcher has seen the queue as it is now, and has had time to act."""
    seen = set()
    until(lambda: seen.add(cluster.user.json("status")["launcher"]["surveyed"]) or len(seen) > count)


def pilots_by_node(cluster):
    return dict(line.split() for line in cluster.pilots("RUNNING", "%N %i"))


def finish(user, payloads):
    user.write("go", "")
    user("wait")
    assert user.counts() == {"finished": payloads}


@pytest.mark.parametrize("cluster", ["PartitionName=side Nodes=n8"], indirect=True)
def test_pilots_give_way_to_a_job_that_waits_for_them_and_to_no_other(cluster):
    user = cluster.user
    cluster.control("update nodename=n8 availablefeatures=rare")
    side = cluster.occupy("--exclusive", "-p", "side")
    fill(cluster, 7, max_nodes=1, max_queued=8, submit_args=["--exclude=n8"])
    before = cluster.pilots("all")
    idlers = [
        cluster.occupy("--exclusive", *options.split(), running=False)
        for options in (
            "-N6 --hold",
            f"-N6 -d afterok:{side}",
            "-N6 --begin=now+1hour",
            "-N6 -t 2-0",
            "-p side",
            "-C rare",
        )
    ]
    await_polls(cluster)
    assert cluster.pilots("RUNNING") == cluster.pilots("all") == before
    assert set(cluster.pilots("RUNNING", "%l")) == {"12:00:00"}

    cluster.other.shell("scancel", side, *idlers[1:])
    cluster.configure(max_nodes=1, max_queued=8)
    user("launcher", "stop")
    user("submit", user.commands([gate()], "more.txt"), "--cores", 4)
    user("launcher", "start")
    user.await_count("running", 8)
    before = set(cluster.pilots("RUNNING"))
    cluster.control(f"release {idlers[0]}")
    until(lambda: cluster.field(idlers[0], "%T") == "RUNNING")
    assert len(before & set(cluster.pilots("RUNNING"))) == 2
    assert set(cluster.pilots("all")) == before  # no new pilot took the nodes in between
    until(lambda: user.counts()["running"] == 2)
    cluster.other.shell("scancel", idlers[0])
    finish(user, 8)  # though they have no retries
    assert sorted(row["attempts"] for row in user.json("list")) == [1] * 2 + [2] * 6


def test_the_pilot_that_loses_least_gives_way_unless_a_job_needs_another_node(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-w", "n[4-8]")
    fill(cluster, 2, max_nodes=1)
    await_polls(cluster)
    old = pilots_by_node(cluster)
    user("submit", user.commands([gate()], "young.txt"), "--cores", 4)
    user.await_count("running", 3)
    job = cluster.occupy("--exclusive")
    assert cluster.field(job, "%N") == "n3"
    assert pilots_by_node(cluster) == old
    cluster.other.shell("scancel", job)
    user.await_count("running", 3)
    young = pilots_by_node(cluster)["n3"]
    cluster.occupy("-w", "n1")
    assert pilots_by_node(cluster) == {"n2": old["n2"], "n3": young}


def test_a_limit_is_lowered_for_a_job_that_is_due_and_its_start_comes_forward(cluster):
    first = cluster.occupy("--exclusive", "-N", "4", "-t", "30")
    fill(cluster, 4, max_nodes=1)
    before, free_at = cluster.pilots("RUNNING"), int(cluster.field(first, "%e"))
    cluster.user("launcher", "stop")
    big = cluster.occupy("--exclusive", "-N", "6", "-t", "10", running=False)
    until(lambda: cluster.field(big, "%S") != "N/A")
    assert int(cluster.field(big, "%S")) > free_at + 11 * 3600
    cluster.user("launcher", "start")
    until(lambda: (start := cluster.field(big, "%S")).isdigit() and int(start) <= free_at)
    assert cluster.pilots("RUNNING") == before
    assert cluster.pilots("RUNNING", "%l").count("12:00:00") == 2


def test_a_job_that_does_not_start_after_all_ends_one_pilot_only(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-N", "7")
    # A real job that Slurm will not start, for a reason that the launcher cannot see.
    cluster.wrap("squeue", '$real "${@/EligibleTime/SubmitTime}" | sed s/BeginTime/Resources/')
    fill(cluster, 1, yield_grace="1s")
    cluster.occupy("--exclusive", "--begin=now+2days", running=False)
    until(lambda: not cluster.pilots())
    until(lambda: "left for a waiting job" in user("why").stdout)
    second = until(lambda: cluster.pilots("RUNNING"), 120)
    await_polls(cluster)
    assert cluster.pilots("RUNNING") == second
    assert len(cluster.pilots("all")) == 2


def test_the_sites_caps_hold_and_yielding_can_be_turned_off(cluster):
    user = cluster.user
    own = [cluster.occupy("--hold", running=False, user=user) for _ in range(2)]
    cluster.configure(max_queued=2, min_nodes=4, **{"yield": False})
    with open(user.folder / "gapfit.toml", "a") as file:
        file.write('limits = [{ max_nodes = 2, max_time = "20m" }, { max_nodes = 8, max_time = "40m" }]\n')
    user("submit", user.commands([gate()] * 8), "--cores", 4)
    user("launcher", "start")
    until(lambda: "max_queued" in user("why").stdout)
    assert cluster.pilots("all") == own
    user.shell("scancel", own[0])
    user.await_count("running", 8)
    before = cluster.pilots("RUNNING", "%i %l")
    assert {line.split()[1] for line in before} == {"40:00"}
    job = cluster.occupy("--exclusive", running=False)
    await_polls(cluster)
    assert (cluster.field(job, "%T"), cluster.pilots("RUNNING", "%i %l")) == ("PENDING", before)


def test_while_the_site_pauses_launchers_no_pilot_makes_way_for_a_larger_one(cluster):
    user = cluster.user
    user.env["GAPFIT_SITE"] = str(user.folder / user.write("site.toml", "[launcher]\nmax_pilots = 1"))
    big = cluster.occupy("--exclusive", "-N", "7")
    fill(cluster, 1)
    user("submit", user.commands([gate()] * 7, "more.txt"), "--cores", 4)
    before = cluster.pilots("RUNNING")
    user.write("site.toml", "[launcher]\nmax_pilots = 1\npaused = true")
    until(lambda: "has paused" in user("why").stdout)
    cluster.other.shell("scancel", big)
    until(lambda: user.json("report")["idle"].get("paused by the site"))
    await_polls(cluster)
    assert cluster.pilots() == before
    user.write("site.toml", "[launcher]\nmax_pilots = 1")
    until(lambda: cluster.pilots("RUNNING", "%D") == ["8"])


@pytest.mark.parametrize("cluster", ["PrivateData=jobs,reservations"], indirect=True)
def test_where_jobs_are_hidden_slurm_shapes_short_pilots_and_the_user_is_told(cluster):
    user = cluster.user
    big = cluster.staircase_scene()
    planned = cluster.field(big, "%S")
    cluster.configure(min_time="7m", max_pilots=1)
    user("submit", user.commands([gate()] * 8), "--cores", 4)
    user("launcher", "start")
    (pilot,) = until(lambda: cluster.pilots("RUNNING"))
    nodes = int(cluster.field(pilot, "%D"))
    assert nodes <= 3
    assert int(cluster.field(pilot, "%e")) <= time.time() + 3600
    user.await_count("running", nodes)
    assert cluster.field(big, "%S") == planned
    for told in (user("why").stdout, user("doctor", "--no-pilot").stdout):
        assert "an hour at most, and nodes cannot be given back" in told
    finish(user, 8)


PREEMPTION = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=low Nodes=n1 PriorityTier=0"


@pytest.mark.parametrize("cluster", [PREEMPTION], indirect=True)
def test_being_preempted_is_no_fault(cluster):
    user = cluster.user
    fill(cluster, 1, queue="low", **{"yield": False})
    for _ in range(3):  # as many deaths would fail the payload
        job = cluster.occupy("--exclusive", "-w", "n1")
        until(lambda: user.counts() == {"ready": 1})
        cluster.other.shell("scancel", job)
        user.await_count("running", 1)
    assert cluster.pilots("all", "%T") == ["PREEMPTED"] * 3 + ["RUNNING"]
    finish(user, 1)


def test_a_checkpoint_payload_saves_before_its_node_is_given_back_and_resumes(cluster):
    user = cluster.user
    cluster.occupy("--exclusive", "-N", "7")
    cluster.configure()
    command = """cd $GAPFIT_SANDBOX; [ -e state ] && exec cat state
    trap 'sleep 1; echo saved > state; exit' USR1; touch ~/armed; while :; do sleep 0.1; done"""
    run = user.background("run", user.payloads({"command": command, "checkpoint": True}))
    until((user.folder / "armed").exists)
    cluster.other.shell("scancel", cluster.occupy("--exclusive"))
    until(lambda: run.poll() is not None)
    (row,) = user.json("list")
    assert (run.returncode, row["attempts"], user.stdout(row)) == (0, 2, "saved\n")


def test_a_straggler_moves_to_a_narrow_pilot_and_the_report_says_why_nodes_are_idle(cluster):
    user = cluster.user

    def await_cause(cause):
        until(lambda: cause in user.json("report")["idle"])

    cluster.configure(max_pilots=1, max_submissions=2)
    user("submit", user.commands([gate("never"), *[gate()] * 7]), "--cores", 4, "--time", "2h")
    user("launcher", "start")
    user.await_count("running", 8)
    user.write("go", "")
    until(lambda: cluster.pilots("all", "%D %T") == ["8 COMPLETED", "1 RUNNING"])
    until(lambda: user.json("list")[0]["attempts"] == 2)
    assert "for a few stragglers" in user.json("show", 1)["history"][0]["error"]
    await_cause("no payload was waiting")
    user("submit", user.commands(["true"], "wide.txt"), "--cores", 5)
    await_cause("no pilot could hold the payloads")

    user("launcher", "stop")
    cluster.configure(max_submissions=2)
    user("submit", user.commands(["true"], "more.txt"))
    user("launcher", "start")
    await_cause("at max_submissions")
    assert "2 jobs submitted in the last hour" in user("why").stdout
    assert len(cluster.pilots("all")) == 2

    cluster.wrap("sinfo", "exit 1")
    until(lambda: user.json("status")["launcher"]["error"])
    assert user.json("report")["node_hours"]["offered"] == user.json("report")["node_hours"]["offered"]


def test_an_adopted_pilot_hears_the_new_launcher_and_drains_when_that_dies(cluster):
    user, limit = cluster.user, 5
    cluster.configure()
    user("submit", user.payloads({"command": f"trap exit USR1; {gate()}", "checkpoint": True}))
    user("launcher", "start")
    user.await_count("running", 1)
    user("launcher", "stop")
    hurry = f"from gapfit.launcher import fleet; fleet.BEAT, fleet.ORPHANED_AFTER = 0.2, {limit}"
    launcher = user.patched(hurry, "launcher", "start", "--foreground")
    await_polls(cluster, limit + 3)
    assert cluster.pilots("all", "%T") == ["RUNNING"]
    launcher.kill()
    until(lambda: not cluster.pilots())
    assert [attempt["outcome"] for attempt in user.json("show", 1)["history"]] == ["saved"]


def test_a_pilot_that_is_taking_its_time_to_save_still_gives_way(cluster):
    user = cluster.user
    cluster.configure(yield_grace="1s")
    command = f"trap 'touch saving' USR1; touch armed; {gate()}"
    user("submit", user.payloads({"command": command, "checkpoint": {"grace": "1h"}}))
    user("launcher", "start")
    until((user.folder / "armed").exists)
    stopper = user.background("launcher", "stop", "--cancel")
    until((user.folder / "saving").exists)
    cluster.occupy("--exclusive", "-N", "8")
    assert stopper.wait() == 0
