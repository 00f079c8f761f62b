"""A real Grid Engine, as a user who is not root."""

import contextlib
import time
from collections import Counter

import pytest
from contract import Bed, Contract, stand_in
from gridengine_cluster import Grid
from helpers import assert_each_ran_once, gate, held, until
from replay import recorded

from gapfit.launcher.batch.base import JobState
from gapfit.payload.errors import GapfitError

pytestmark = pytest.mark.xdist_group("gridengine")
PREFIX = "gapfit-test-"


@pytest.fixture(scope="module")
def master(request):
    return Grid(request)


@pytest.fixture
def grid(master):
    yield master
    master.reset()


def busy_hosts(user):
    return Counter(row["host"] for row in user.json("list", "--state", "running"))


def bed_of(grid):
    @contextlib.contextmanager
    def full():
        grid.change("-sconf", "-Mconf", max_u_jobs=1)
        job = grid.user.shell("qsub", "-terse", "-h", "-b", "y", "true").stdout.strip()
        yield
        grid.user.shell("qdel", job)
        grid.change("-sconf", "-Mconf", max_u_jobs=0)

    cases = {"held": {"submit_args": ["-h"]}, "refused": {"submit_args": ["-P", "none-such"]}}
    return Bed(grid.user, system="gridengine", nodes=4, cores=4, down=grid.down, full=full, **cases)


@pytest.fixture
def bed(grid):
    return bed_of(grid)


def test_backfill_takes_whole_hosts_and_does_not_move_the_big_job(grid):
    user = grid.user
    grid.occupy("-l h_rt=600,h=n1")
    big = grid.occupy("-R y -pe mpi 12 -l h_rt=1800,h=n1|n2|n3", running=False)
    planned = until(lambda: grid.planned_start(big))
    grid.configure()
    gaps = user.json("gaps")
    assert [gap["nodes"] for gap in gaps] == [3, 1]
    assert gaps[0]["seconds"] == pytest.approx(planned - 60 - time.time(), abs=20)
    assert gaps[1]["seconds"] is None

    user.env["SECRET"] = "hush"
    run = user.background("run", user.commands(held(30)))
    user.await_count("running", 12)
    assert busy_hosts(user) == {"n2": 4, "n3": 4, "n4": 4}
    assert {row["rank"] for row in user.json("list", "--state", "running")} == {0, 1}
    shown = grid.other.shell("qstat", "-j", "gapfit-*").stdout
    assert "-1023" in shown
    assert "hush" not in shown
    assert grid.planned_start(big) == planned
    user.write("go", "")
    assert run.wait() == 0
    assert_each_ran_once(user, 30)
    until(lambda: not grid.states())


def test_just_enough_pilots_end_for_a_waiting_job_and_their_payloads_run_again(grid):
    user = grid.user
    grid.configure(max_nodes=1)
    run = user.background("run", user.commands(f"{gate()}; echo {n} >> ran" for n in range(16)))
    user.await_count("running", 16)
    pilots = set(grid.states())
    grid.occupy("-h -pe mpi 16", running=False)
    grid.occupy("-pe mpi 6 -l h_rt=600")
    assert len(pilots & set(grid.states())) == 2
    assert user.counts()["running"] == 8
    user.write("go", "")
    assert run.wait() == 0
    assert_each_ran_once(user, 16)


def test_init_and_doctor_give_a_queue_mode_that_works_on_loose_slots(grid):
    user = grid.user
    grid.add_environment("spread", "$round_robin")
    grid.add_environment("smp", "$pe_slots")
    grid.occupy("-pe spread 8")
    assert "gridengine answers" in user("run", user.commands(held(8)), code=2).stderr
    user("init")
    assert any(line.startswith('mode = "queue"') for line in user.lines("gapfit.toml"))
    assert {finding["check"]: finding["result"] for finding in user.json("doctor")}["pilot"] == "ok"
    user.env["GAPFIT_DIR"] = "odd $JOB_ID, a:b"
    run = user.background("run", "work.txt")
    user.await_count("running", 8)
    assert busy_hosts(user) == dict.fromkeys(["n1", "n2", "n3", "n4"], 2)
    user.write("go", "")
    assert run.wait() == 0
    assert_each_ran_once(user, 8)


def test_run_inside_a_job_uses_its_uneven_slots_and_keeps_to_its_time(grid):
    user = grid.user
    user.payloads(*({"command": command} for command in held(9)), {"command": "true", "time": "10m"})
    script = 'PATH=$SGE_O_PATH; gapfit run work.jsonl; echo "status $?"'
    user.shell("qsub", "-cwd", "-o", "out", "-j", "y", "-pe", "mpi", "6", "-l", "h_rt=300", stdin=script)
    until(lambda: len(user.lines("ran")) == 6)
    user.await_count("running", 6)
    assert sorted(busy_hosts(user).values()) == [2, 4]
    user.write("go", "")
    until(lambda: "status 1" in user.lines("out"))
    assert user.counts() == {"finished": 9, "ready": 1}
    assert "needs 10m" in " ".join(user.lines("out"))


def test_gaps_and_limits_follow_the_site_and_the_settings(grid):
    user, bed = grid.user, bed_of(grid)
    grid.occupy("-l h=n1")
    grid.administer("qmod -d all.q@n4", "qmod -e all.q@n4")
    grid.administer(*(f"qconf {verb} exechost complex_values slots=3 n3" for verb in ("-mattr", "-dattr")))

    def free(**settings):
        return sorted((step.cores, step.nodes) for step in bed.ask("view", PREFIX, settings=settings).steps)

    def refusal(**settings):
        grid.configure(**settings)
        return user("gaps", code=2).stderr

    assert free() == [(3, 1), (4, 1)]
    assert free(cores=3) == [(3, 3)]
    assert free(submit_args=["-l", "h=n1|n2,mem_free=1M", "-soft", "-l", "h=n1"]) == [(4, 1)]
    assert "gapfit.toml:6: Grid Engine has no queue 'al.q': did you mean `all.q`?" in refusal(queue="al.q")
    assert "no parallel environment 'mpo'" in refusal(submit_args=["-pe", "mpo"])
    assert "satisfies -l gpu=1" in refusal(submit_args=["-l", "gpu=1"])
    with pytest.raises(GapfitError, match=r"cores: no host of queue all\.q has that many slots"):
        bed.ask("machine", settings={"cores": 5})

    start = time.strftime("%Y%m%d%H%M.%S", time.localtime(time.time() + 900))
    grid.administer(f"qrsub -a {start} -d 600 -q all.q@n2", "qrdel -u root")
    ends = {step.cores: step.until for step in bed.ask("view", PREFIX).steps}
    assert ends == {3: None, 4: pytest.approx(time.time() + 840, abs=30)}

    grid.change("-sq all.q", "-Mq", h_rt="1:00:00", pe_list="NONE")
    grid.change("-sconf", "-Mconf", max_u_jobs=7)
    grid.change("-ssconf", "-Msconf", maxujobs=3, params="none")
    machine = bed.ask("machine")
    assert (machine.max_seconds, machine.max_jobs, machine.max_pilots, machine.max_nodes) == (3600, 7, 3, 1)
    assert [(size.nodes, size.cores) for size in machine.sizes] == [(4, 1)]
    assert all(any(word in it for it in machine.warnings) for word in ("one core", "weight_priority", "MONITOR"))
    assert not machine.blind
    assert bed.ask("machine", settings={"yields": False}).blind


def test_a_slot_range_takes_what_is_free_and_an_error_state_is_explained(grid):
    bed = bed_of(grid)
    grid.occupy("-pe mpi 10")
    order = bed.order(f"{PREFIX}1", nodes=4)._replace(least=60.0)
    bed.ask("submit", order)
    until((path := grid.user.folder / order.name / "arguments").exists)
    assert sorted(path.read_text().split("\0")[-3].split(",")) == ["2", "4"]
    bed.ask("cancel", [order.name])
    bed.ask("submit", bed.order(name := f"{PREFIX}2"), settings={"submit_args": ["-i", "/none/such"]})
    until(lambda: bed.ask("jobs", PREFIX)[name].state == JobState.UNRUNNABLE)
    assert "/none/such" in bed.ask("jobs", PREFIX)[name].reason


def test_the_queue_shows_in_nodes_the_jobs_that_wait_only_for_slots(grid):
    bed = bed_of(grid)
    grid.add_environment("smp", "$pe_slots")
    grid.occupy("-l h=n1,h_rt=900")
    bed.ask("submit", bed.order(f"{PREFIX}7", nodes=3), settings={"submit_args": ["-l", "h=!n1"]})
    bed.await_running(PREFIX, f"{PREFIX}7")
    needs = {
        "-pe mpi 7": [1],  # with the three loose slots of n1
        "-pe mp* 8": [2],
        "-pe mpi 16": [4],
        "-pe smp 4": [1],
        "-t 1-5 -l h=n2|n3": [1, 1],  # four tasks share a host
        "-pe mpi 17": [],
        "-pe mpi 7 -h": [],
        "-pe mpi 7 -a 203701010000": [],
        "-pe mpi 7 -l arch=other": [],
        "-pe mpi 7 -N gapfit-another-1": [],
    }
    jobs = {options: grid.occupy(options, running=False) for options in needs}
    grid.user.shell("qsub", "-h", "-b", "y", "true")
    view = bed.ask("view", PREFIX, queue=True)
    assert {it: [job.nodes for job in view.queue.waiting if job.id == jobs[it]] for it in needs} == needs
    everywhere, narrow = view.queue.zones
    assert (everywhere.free, everywhere.ours, narrow.ours) == (0, {7: 3}, {7: 2})
    assert everywhere.changes == [(pytest.approx(time.time() + 900, abs=60), 1)]
    assert (view.own_waiting, view.own_running) == (1, 0)


def test_no_recorded_failure_drops_or_doubles_a_pilot(grid):
    user = grid.user
    grid.configure(max_pilots=1, max_nodes=1)
    user("submit", user.commands(held(8)))

    def spoiled(program, name, first=""):
        script = f"{first}\necho >>{user.folder}/{name}\n{recorded(f'gridengine/{name}').script}"
        return stand_in(user, program, script)

    with spoiled("qsub", "err-queue-limit"):
        user("launcher", "start")
        until(lambda: user.lines("err-queue-limit"))
        user("launcher", "stop")
    assert not grid.states()
    with spoiled("qsub", "err-down-qsub", '/usr/bin/qsub "$@" >/dev/null'):  # it is accepted, but the answer is lost
        user("launcher", "start")
        user.await_count("running", 4)
    with spoiled("qstat", "err-down-qstat"):
        until(lambda: len(user.lines("err-down-qstat")) >= 3)
        assert "Connection refused" in user("why").stdout
    assert len(grid.states()) == 1
    user.write("go", "")
    user("wait")
    assert_each_ran_once(user, 8)
    assert len({row["pilot"] for row in user.json("list")}) == 1
    user("launcher", "stop", "--cancel")


class TestGridEngine(Contract):
    """Last, since hosts take half a minute to find a master that was down."""
