"""The real launcher and real pilots, on stand-ins for Torque's and Moab's commands. No real server is met."""

import contextlib
import json
import shlex
import sys
import time

import pytest
from contract import Bed, Contract
from helpers import ROOT, gate, held, until
from replay import Replay, Reply

from gapfit.launcher.pilots.launch import bundled_mpiexec

PREFIX = "gapfit-test-"
HEADER = "Partition     Tasks  Nodes      Duration   StartOffset       StartDate\n"
STAIRCASE = f"""{HEADER}\
---------     -----  -----  ------------  ------------  --------------
ALL               6      3      00:10:00      00:00:00  11:32:38_08/19
ALL               2      1      INFINITY      00:00:00  11:32:38_08/19
"""
# Cray's launcher takes the same -n. This one starts every rank on this host.
APRUN = f'echo "$*" >>"$HOME/aprun"; exec {bundled_mpiexec()} -launcher fork -hosts localhost "${{@:3}}"'


class Site:
    def __init__(self, user):
        self.user, self.replay, self.folder = user, Replay(user), user.folder / "server"
        self.folder.mkdir()
        program = shlex.join([sys.executable, "-S", f"{ROOT}/tests/testbeds/torque-stand-in.py", str(self.folder)])
        self.real = {name: f'{program} {name} "$@"' for name in ("qsub", "qstat", "qdel", "pbsnodes")}
        for name, script in self.real.items():
            self.replay.on(name, script)
        self.replay.on("aprun", APRUN)
        cases = {"held": {"submit_args": ["-h"]}, "refused": {"submit_args": ["-l", "licence=1"]}}
        down, full = (lambda: self._flag("down")), (lambda: self._flag("full"))
        self.bed = Bed(user, system="torque", nodes=4, cores=2, down=down, full=full, **cases)

    @contextlib.contextmanager
    def _flag(self, name):
        (self.folder / name).touch()
        yield
        (self.folder / name).unlink()

    def configure(self, **values):
        usual = {"system": "torque", "budget_node_hours": 99, "poll": "1s", "min_time": "1m"}
        self.user.settings(**usual | {"mpi_launcher": ["aprun", "-N", "1"]} | values)

    def occupy(self, nodes, *options):
        words = ["qsub", "-u", "another", "-l", f"nodes={nodes},walltime=00:20:00", *options]
        return self.user.shell(*words, stdin="sleep 600").stdout.strip()

    def filter(self, script):
        (self.user.folder / self.user.write("server/filter", f"#!/bin/bash\n{script}\n")).chmod(0o755)

    def jobs(self):
        return json.loads((self.folder / "jobs.json").read_text())

    def pilots(self):
        return [job for job in self.jobs() if job["Job_Name"].startswith("gapfit-")]


@pytest.fixture
def site(user):
    return Site(user)


class TestTorque(Contract):
    @pytest.fixture
    def bed(self, site):
        return site.bed


def test_a_campaign_fills_the_windows_of_showbf_through_the_sites_launcher(site):
    user = site.user
    site.occupy("1:ppn=2")
    site.replay.on("showbf", Reply(STAIRCASE))
    site.replay.on("showbf --format=xml", Reply(stderr="showbf: invalid option", status=1))
    site.configure(account="a b;$(touch hit)")
    site.filter("cat")
    assert user.json("gaps") == [{"nodes": 3, "seconds": pytest.approx(600, abs=20)}, {"nodes": 1, "seconds": None}]
    assert site.replay.calls("showbf")[-1] == "showbf -c batch -a a b;$(touch hit)"
    run = user.background("run", user.commands(held(12)))
    user.await_count("running", 6)
    short, endless = sorted(site.pilots(), key=lambda job: job["Resource_List"]["walltime"])
    assert (short["nodes"], endless["nodes"]) == (2, 1)
    assert short["Resource_List"]["walltime"] <= "00:09:30" < endless["Resource_List"]["walltime"]
    assert (short["Priority"], short["Account_Name"], short["arguments"]) == ("-1024", "a b;$(touch hit)", [])
    user.write("go", "")
    assert run.wait() == 0
    assert sorted(map(int, user.lines("ran"))) == list(range(12))
    assert sorted(line[:9] for line in user.lines("aprun")) == ["-N 1 -n 1", "-N 1 -n 2"]
    assert not list(user.folder.rglob("hit"))


def test_just_enough_pilots_end_for_a_waiting_job(site):
    user = site.user
    site.occupy("2:ppn=2")
    site.replay.on("showbf", Reply("  4 procs available with no timelimit\n"))
    site.configure(max_nodes=1)
    run = user.background("run", user.commands(f"{gate()}; echo {n} >> ran" for n in range(4)))
    user.await_count("running", 4)
    site.occupy("1:ppn=2")
    until(lambda: site.jobs()[3]["job_state"] == "R")
    assert sorted(job["job_state"] for job in site.pilots()) == ["C", "R"]
    user.write("go", "")
    assert run.wait() == 0
    assert sorted(user.lines("ran")) == list("0123")


def test_a_job_uses_the_shape_that_a_filter_left_it(site):
    site.filter("sed 's/nodes=2:ppn=2/nodes=3:ppn=1/; s/walltime=.*/walltime=00:02:00/'")
    order = site.bed.order(f"{PREFIX}1", nodes=2)
    site.bed.ask("submit", order, settings={"setup": "#PBS -h\ntrue"})
    until((path := site.user.folder / order.name / "arguments").exists)
    words = path.read_text().split("\0")[:-1]
    assert (words[1], words[-2]) == ("3", "1,1,1")
    assert float(words[-1]) - site.jobs()[0]["start_time"] == pytest.approx(120, abs=2)


def test_a_templates_directives_add_to_the_pilots_own(site):
    template = '{% extends "torque.sh.j2" %}{% block directives %}\n#PBS -N mine -l qos=low -h\ndate\n{% endblock %}'
    path = site.user.folder / site.user.write("site.j2", template)
    site.bed.ask("submit", site.bed.order(f"{PREFIX}1", nodes=2), settings={"template": str(path)})
    (job,) = site.jobs()
    assert (job["Job_Name"], job["nodes"], job["Resource_List"]["qos"]) == (f"{PREFIX}1", 2, "low")


def test_the_refusal_of_a_sites_filter_reaches_the_user(site):
    user = site.user
    user.write("rules.toml", 'require = ["account"]')
    site.filter(f"exec gapfit filter torque --rules {user.folder}/rules.toml")
    site.configure()
    done = user("run", user.commands(["true"]), code=None)
    assert done.returncode
    assert "account" in done.stdout + done.stderr
    assert not site.jobs()


def test_init_doctor_and_run_keep_to_the_sites_rules_so_that_its_filter_takes_every_pilot(site):
    user = site.user
    rules = 'require = ["account"]\ndefaults.queue = "debug"\n[queue.debug]\nmax_walltime = "20m"\n'
    user.env["GAPFIT_SITE"] = path = str(user.folder / user.write("site.toml", rules))
    site.filter(f"exec gapfit filter torque --rules {path}")
    user("init")
    assert 'queue = "debug"' in user.lines("gapfit.toml")
    site.configure()
    last = user.json("doctor", code=1)[-1]
    assert (last["check"], "set `account`" in last["detail"]) == ("site", True)
    done = user("run", user.commands(["true"]), code=1)
    assert "set `account`" in done.stdout + done.stderr

    site.configure(account="abc")
    found = {finding["check"]: finding["detail"] for finding in user.json("doctor")}
    assert found["site"] == f"{path}: the site sets `queue` to debug; the site sets `max_time` to 20m"
    user("run", "work.txt")
    asked = [(job["queue"], job["Resource_List"]["walltime"]) for job in site.jobs()]
    assert asked == [("debug", "00:10:00"), ("debug", "00:20:00")]  # the trial is as short as the queue allows


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"account": "a\n#PBS -h"}, "`account` cannot hold"),
        ({"submit_args": ["-M", "a\nrm x"]}, "`submit_args` cannot hold an empty word, a line break"),
        ({"submit_args": ["-lqos=low,nodes=9"]}, "cannot hold nodes"),
        ({"submit_args": ["-l", "procs=9"]}, "cannot hold -l procs"),
        ({"submit_args": ["-l", "feature=none"]}, "no node of queue batch satisfies `submit_args`"),
        ({"queue": "bacth"}, "did you mean `batch`?"),
    ],
)
def test_bad_settings_are_refused_with_their_line(site, settings, message):
    site.configure(**settings)
    said = site.user("gaps", code=2).stderr
    assert "gapfit.toml:7: " in said
    assert message in said


def test_init_finds_torque_and_the_queues_limits_are_read(site):
    site.user("init")
    assert {'system = "torque"', 'queue = "batch"'} <= set(site.user.lines("gapfit.toml"))

    def limits(**settings):
        machine = site.bed.ask("machine", settings=settings)
        return machine.sizes[0].nodes, machine.max_seconds, machine.max_nodes, machine.max_jobs, machine.blind

    assert limits() == (4, 86400, 3, 50, True)
    site.replay.on("showbf", Reply(STAIRCASE))
    assert limits(submit_args=["-q", "debug"]) == (1, 1800, None, None, False)
    assert limits(queue="route", submit_args=["-l", "feature=slow"]) == (3, 86400, None, None, False)
    site.replay.on("pbsnodes", Reply(stderr="pbsnodes: invalid option -- 'x'\nusage: pbsnodes", status=1))
    assert not site.bed.ask("answers")


def test_run_inside_a_job_uses_its_nodes_and_keeps_to_its_time(site):
    user = site.user
    site.configure()
    user.payloads(*({"command": command} for command in held(4)), {"command": "true", "time": "10m"})
    user.shell("qsub", "-l", "nodes=2:ppn=2,walltime=00:05:00", stdin="gapfit run work.jsonl")
    until(lambda: len(user.lines("ran")) == 4)
    user.write("go", "")
    assert until(lambda: user.lines("server/1.head.status")) == ["1"]
    assert user.counts() == {"finished": 4, "ready": 1}
    assert len(site.jobs()) == 1


def test_the_queue_has_the_eligible_jobs_in_the_schedulers_order(site):
    bed = site.bed
    site.occupy("1:ppn=1")
    bed.ask("submit", bed.order(f"{PREFIX}7", nodes=3))
    jobs = [site.occupy(nodes) for nodes in ("4:ppn=2", "1:ppn=1:fast", "2:ppn=2+n1", "1:ppn=9")]
    site.occupy("1:ppn=1", "-h")

    def waiting():
        return [(job.id, job.nodes) for job in bed.ask("view", PREFIX, queue=True).queue.waiting]

    assert waiting() == [(jobs[0], 4), (jobs[1], 1), (jobs[2], 3)]
    rows = [f"{number}   {9 - n}   1.0  -  another  staff  2  00:20:00  batch" for n, number in enumerate(["4*", "3"])]
    lines = ["JOBID   PRIORITY  XFACTOR  Q  USERNAME  GROUP  PROCS  WCLIMIT  CLASS", *rows, "", "5 eligible jobs"]
    site.replay.on("showq -i", Reply("\n".join(lines)))
    assert waiting() == [(jobs[1], 1), (jobs[0], 4)]
    everywhere, fast = bed.ask("view", PREFIX, queue=True).queue.zones
    assert (everywhere.free, everywhere.ours, fast.ours) == (0, {7: 3}, {7: 1})
    assert everywhere.changes == [(pytest.approx(time.time() + 1200, abs=60), 1)]


def test_a_lost_answer_and_a_broken_listing_neither_drop_nor_double_a_pilot(site):
    user, replay = site.user, site.replay
    site.configure(max_pilots=1, max_nodes=1)
    replay.on("qsub", f"{site.real['qsub']} >/dev/null; echo 'qsub: submit error (End of File)' >&2; exit 1")
    run = user.background("run", user.commands(held(4)))
    user.await_count("running", 2)
    replay.on("qstat", Reply("<Data><Job><Job_Id>1.head</Job_Id>"))
    replay.await_calls("qstat", 2)
    replay.on("qstat", site.real["qstat"])
    user.write("go", "")
    assert run.wait() == 0
    assert sorted(user.lines("ran")) == list("0123")
    assert len(site.jobs()) == 1
