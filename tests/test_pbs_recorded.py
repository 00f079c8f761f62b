"""The PBS back end alone, on recorded output. Sites that the testbed cannot be are edits of the recordings."""

import getpass
import time

import pytest
from pbs_replay import RECORDED_AT, PbsReplay, as_pilot, listing, records, waiting_job
from replay import Reply, recorded

from gapfit.launcher.batch.base import BatchError, JobState, Order, RefusedError
from gapfit.launcher.batch.pbs import Pbs
from gapfit.launcher.planner.limits import Limits, staircase
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

STAIRCASE = [(4, 295), (3, 595), (1, None)]


@pytest.fixture
def site(user, monkeypatch):
    replay = PbsReplay(user)
    monkeypatch.setenv("PATH", user.env["PATH"])
    monkeypatch.setattr(time, "time", lambda: RECORDED_AT)
    return replay


def pbs(**settings):
    return Pbs(Settings(system="pbs", **settings))


def gaps(site, **settings):
    site.show()
    return [(gap.nodes, gap.seconds) for gap in staircase(pbs(**settings).view("gapfit-a-").steps, RECORDED_AT)]


def queue(site):
    site.show()
    return pbs().view("gapfit-a-", queue=True).queue


def test_the_recorded_scene_is_a_staircase_and_a_queue(site):
    assert gaps(site) == STAIRCASE
    (zone,), (big,), depth = queue(site)
    assert (big.id, big.nodes, big.seconds, depth, zone.free) == ("4.ctl", 4, 1800, 10, 4)
    assert [(at - RECORDED_AT, nodes) for at, nodes in zone.changes] == [(295, -1), (595, 2), (1195, 2), (3895, 1)]
    assert pbs().machine().warnings == []


def test_the_vnodes_of_a_host_count_as_one_node(site):
    for name in ("n5", "n7"):
        host = site.vnodes[name]
        part = host | {"resources_available": {"host": name, "ncpus": 2, "ngpus": 1, "mem": "@" + name}}
        site.vnodes |= {f"{name}[0]": part, f"{name}[1]": dict(part)}
        host["resources_available"] |= {"ncpus": 0}
    site.jobs["4.ctl"]["estimated"]["exec_vnode"] = "(n5[0]:ncpus=2+n5[1]:ncpus=2)+(n6:ncpus=4)"
    assert gaps(site) == STAIRCASE
    assert gaps(site, gpus=2, memory=2**34) == [(2, 595), (1, None)]
    site.vnodes["n7[1]"] |= {"state": "job-busy", "jobs": ["9.ctl/0", "9.ctl/1"], "resources_assigned": {"ncpus": 2}}
    assert gaps(site) == [(3, 295), (2, 595)]
    assert gaps(site, cores=2) == STAIRCASE
    assert gaps(site, cores=2, gpus=2) == [(1, 595)]


@pytest.mark.parametrize(
    "change",
    [
        {"job_state": "H"},
        {"job_state": "W"},
        {"queue": "R3"},
        {"comment": "Not Running: User has reached queue workq running job limit."},
        {"comment": "Not Running: Insufficient amount of server resource: licences"},
        {"comment": "Not Running: Job would cross dedicated time boundary"},
        {"comment": "Can Never Run: Not enough total nodes available"},
        {"comment": "", "etime": "Mon Jan  4 18:34:37 2027"},
        {"Job_Name": "gapfit-other-1", "Priority": -1024},
    ],
    ids=str,
)
def test_a_job_that_waits_for_something_else_is_not_in_the_queue(site, change):
    site.jobs["4.ctl"] |= change
    assert queue(site).waiting == []


def test_a_job_at_a_limit_is_not_in_the_queue_when_its_comment_blames_the_nodes(site):
    batch, blames_nodes = pbs(), site.jobs["4.ctl"]["comment"]

    def waits(comment=blames_nodes):
        site.jobs["4.ctl"]["comment"] = comment
        site.show()
        return bool(batch.view("gapfit-a-", queue=True).queue.waiting)

    assert waits()
    assert not waits("Not Running: Server per-project limit reached on resource ncpus")
    assert not waits()
    del site.jobs["2.ctl"]
    assert waits()
    site.queues["workq"]["max_run"] = "[u:PBS_GENERIC=1]"
    assert not waits()


def test_waiting_jobs_come_in_the_schedulers_order_with_the_hosts_that_they_need(site):
    def job(select, place="free", **changes):
        return waiting_job(Resource_List={"select": select, "place": place}, estimated={}, **changes)

    site.queues["urgent"] = site.queues["workq"] | {"Priority": 100, "backfill_depth": 2}
    site.jobs = {
        "5.ctl": job("9:ncpus=1"),
        "6.ctl": job("3:ncpus=1", "scatter", queue="urgent"),
        "7[].ctl": job("ncpus=1:host=n5+ncpus=1:host=n6", job_state="B", array_state_count="Queued:2 Running:0"),
        "8.ctl": job("1:ncpus=4:ngpus=1"),
    } | site.jobs
    zones, waiting, depth = queue(site)
    assert [(it.id, it.nodes) for it in waiting] == [("4.ctl", 4), ("6.ctl", 3), ("5.ctl", 3), *[("7[].ctl", 2)] * 2]
    assert (zones[waiting[-1].zones[-1]].free, depth) == (2, 12)


def test_without_estimates_it_makes_its_own_and_warns(site):
    del site.jobs["4.ctl"]["estimated"]
    assert gaps(site) == STAIRCASE
    assert queue(site).depth == 0
    assert "strict_ordering" in pbs().machine().warnings[0]


def test_json_as_other_releases_write_it(site):
    variables = '"A":005,\n"B":.5,\n"C":"ab\\,c",\n"D":"say "no"",\n"E":-nan,\n'
    jobs = listing("Jobs", site.jobs).stdout.replace('"PBS_O_HOME"', f'{variables}"PBS_O_HOME"')
    site.on("qstat", Reply(f"Welcome!\n{jobs}"))
    assert len(pbs().view("gapfit-a-", queue=True).queue.waiting) == 1
    limits = '"max_queued": "[u:PBS_GENERIC=2]", "max_queued": "[u:other=15]", "enabled"'
    site.on("qstat -Q", Reply(listing("Queue", site.queues).stdout.replace('"enabled"', limits)))
    assert pbs().machine().max_jobs == 2


def test_a_site_that_hides_jobs_or_starts_none(site):
    site.server["query_other_jobs"], site.jobs = "False", {}
    assert queue(site) is None
    assert pbs().machine().blind
    site.queues["workq"]["started"] = "False"
    assert gaps(site) == []


def test_limits_come_from_the_server_and_from_behind_a_routing_queue(site):
    work = site.queues["workq"]
    site.server |= {"max_queued": f"[u:PBS_GENERIC=5],[u:{getpass.getuser()}=30]", "resources_max": {"nodect": 6}}
    site.queues |= {
        "route": {"route_destinations": "small,large@ctl", "max_queued": "[o:PBS_ALL=20]"},
        "small": work | {"resources_min": {"walltime": "00:10:00"}, "resources_max": {"walltime": "03:00:00"}},
        "large": work | {"resources_min": {"walltime": "01:00:00"}, "resources_max": {"walltime": "48:00:00"}},
    }
    site.queues["large"]["resources_min"]["nodect"], site.queues["large"]["max_run"] = 4, "[u:PBS_GENERIC=2]"
    site.show()
    route, large = pbs(queue="route").machine(), pbs(queue="large").machine()
    assert (route.min_nodes, route.max_nodes, route.max_seconds, route.max_jobs) == (1, 6, 48 * 3600, 20)
    assert (large.min_nodes, large.max_pilots, large.max_jobs) == (4, 2, 30)
    assert [Limits(Settings(), machine).shortest for machine in (route, large)] == [600, 3600]
    assert gaps(site, queue="route") == STAIRCASE


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"queue": "wrokq"}, "did you mean `workq`"),
        ({"queue": "R3"}, "a reservation has no gaps"),
        ({"gpus": 1}, "no node of queue workq satisfies `gpus`"),
        ({"submit_args": ["-l", "site=x,walltime=60"]}, "cannot hold -l walltime"),
        ({"submit_args": ["-lselect=2:model=a"]}, "a number of chunks"),
        ({"submit_args": ["-l", "place=pack"]}, "place=pack"),
        ({"submit_args": ["-hN", "x"]}, "cannot hold -N"),
        ({"submit_args": ["--constraint=gpu"]}, "not qsub's"),
        ({"submit_args": ["--", "/bin/true"]}, "for the job script"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(site, settings, words):
    with pytest.raises(FieldError, match=words):
        pbs(**settings).machine()


def test_the_users_options_are_merged_into_qsubs(site):
    site.on("qsub", Reply("Mind the maintenance on 2027-02-01\n7.ctl\n"))
    words = ["-l", 'select=1:arch=linux,place=scatter:group=rack,disks="a,b"', "-V", "-P", "x"]
    assert pbs(submit_args=words, gpus=2).submit(Order("gapfit-a-1", "/w", 3, 4, 3600.0, 120.0)) == "7.ctl"
    assert site.calls("qsub") == [
        'qsub -f -m n -q workq -p -1024 -l disks="a,b" -V -P x -N gapfit-a-1 -r n -j oe -o /dev/null '
        "-l min_walltime=120,max_walltime=3600 -l select=3:ncpus=4:ngpus=2:arch=linux:mpiprocs=1 "
        "-l place=scatter:exclhost:group=rack"
    ]


@pytest.mark.parametrize(
    "name",
    [
        "max-without-min",
        "min-above-max",
        "node-range",
        "nodes-with-place",
        "over-walltime",
        "unknown-queue",
        "unknown-resource",
    ],
)
def test_each_recorded_refusal_is_final(site, name):
    site.on("qsub", reply := recorded(f"openpbs/err-{name}"))
    with pytest.raises(RefusedError) as caught:
        pbs().submit(Order("gapfit-a-1", "/w", 1, 4, 600.0))
    assert reply.stderr.strip() in str(caught.value)


def test_a_job_that_is_gone_is_no_error_to_cancel_but_a_dead_server_is(site):
    site.on("qselect", Reply("12.ctl\n"))
    for name in ("qdel-finished", "unknown-job-qdel"):
        site.on("qdel", recorded(f"openpbs/err-{name}"))
        pbs().cancel(["gapfit-a-1"])
    assert site.calls("qdel") == ["qdel 12.ctl"] * 2
    site.on("qdel", recorded("openpbs/err-down-qdel"))
    with pytest.raises(BatchError, match="Connection refused"):
        pbs().cancel(["gapfit-a-1"])


def test_a_job_is_deleted_again_only_after_a_failure_or_a_long_time(site, monkeypatch):
    batch, later = pbs(), time.monotonic() + 3600
    site.on("qselect", Reply("12.ctl\n"))
    site.on("qdel", recorded("openpbs/err-down-qdel"))
    with pytest.raises(BatchError):
        batch.cancel(["gapfit-a-1"])
    site.on("qdel", Reply())
    batch.cancel(["gapfit-a-1"])
    batch.cancel(["gapfit-a-1"])
    assert len(site.calls("qdel")) == 2
    monkeypatch.setattr(time, "monotonic", lambda: later)
    batch.cancel(["gapfit-a-1"])
    assert len(site.calls("qdel")) == 3


def test_a_pilot_that_ended_is_looked_up_in_the_history_once(site):
    batch = pbs()
    site.on("qsub", Reply("12.ctl\n"))
    batch.submit(Order("gapfit-a-1", "/w", 1, 4, 600.0))
    ended = as_pilot(records("finished-job-json", "Jobs")["12.ctl"], "gapfit-a-1")
    site.on("qstat -E -x", listing("Jobs", {"12.ctl": ended}))
    job = batch.jobs("gapfit-a-")["gapfit-a-1"]
    assert (job.state, job.end - job.start, job.reason) == (JobState.REMOVED, 27, "out of time")
    assert batch.jobs("gapfit-a-") == {}


def test_torque_is_not_taken_for_pbs(site, monkeypatch):
    assert Pbs.answers()
    site.on("qstat -B", recorded("openpbs/err-down-qstat"))
    assert Pbs.answers()
    site.on("qstat -B", Reply("", "qstat: invalid option -- 'F'\n", 2))
    assert not Pbs.answers()
    for name in ("PBS_JOBID", "PBS_NODEFILE", "PBS_NUM_NODES"):
        monkeypatch.setenv(name, "1")
    assert Pbs.allocation() is None


def test_an_allocation_is_read_from_its_node_file_if_the_server_is_out_of_reach(site, user, monkeypatch):
    nodes = user.folder / user.commands(["n1", "n1", "n1", "n2"], "nodes")
    for name, value in {"PBS_JOBID": "1.ctl", "PBS_JOBDIR": "/", "PBS_NODEFILE": nodes, "NCPUS": 2}.items():
        monkeypatch.setenv(name, str(value))
    site.on("qstat", recorded("openpbs/err-down-qstat"))
    assert Pbs.allocation() == ("pbs", [3, 2], None, [])


def test_a_job_is_queued_until_its_node_has_taken_it(site):
    job = next(job for job in site.jobs.values() if job["job_state"] == "R")
    site.jobs = {"9.ctl": as_pilot(job, "gapfit-a-1")}
    site.on("qselect", Reply("9.ctl\n"))
    site.show()
    assert pbs().jobs("gapfit-a-")["gapfit-a-1"].state == JobState.RUNNING
    del site.jobs["9.ctl"]["stime"]
    site.show()
    assert pbs().jobs("gapfit-a-")["gapfit-a-1"].state == JobState.QUEUED
