"""The real launcher and real pilots, with stand-in commands that replay what real schedulers said when they failed.

The pilot stays queued while things go wrong. It then gives no sign of life, so only the listings keep it from being
dropped and submitted again.
"""

import re
import subprocess

import pytest
from helpers import until
from pbs_replay import PbsReplay, as_pilot, listing, waiting_job
from replay import Replay, Reply, recorded

ACCEPT = 'cat >"$HOME/part"; mv "$HOME/part" "$HOME/script$(ls "$HOME" | grep -c ^script)"'


def once_submitted(reply):
    return f'[ -e "$HOME/script0" ] || exit 0; {reply.script}'


class Scene:
    """One payload and a launcher. The job of its first pilot is listed from its submission on."""

    def __init__(self, user):
        self.user = user
        user.settings(system=self.system, budget_node_hours=1000, poll="0.05s", min_time="1m", max_pilots=1)
        user("submit", user.commands(['echo >> "$GAPFIT_SUBMIT_DIR/ran"']))
        self.prefix = user.json("status")["pilot_prefix"]
        self.mend()

    def start(self):
        self.launcher = self.user.background("launcher", "start", "--foreground")
        until(lambda: self.submissions)

    @property
    def submissions(self):
        return len(self.replay.calls(self.submit))

    def suffer(self, command, reply):
        self.replay.on(command, reply)
        self.replay.await_calls(self.poll, 4)
        self.mend()

    def run_job(self, number=0):
        until((script := self.user.folder / f"script{number}").exists)
        subprocess.run(["bash", script], env=self.user.env | self.variables, cwd="/", check=True, timeout=60)

    def assert_it_runs_once(self, *, submissions, job=0):
        self.run_job(job)
        self.user("wait")
        assert (self.user.lines("ran"), self.submissions) == ([""], submissions)
        assert [row["attempts"] for row in self.user.json("list")] == [1]


class PbsScene(Scene):
    system, submit, cancel, poll = "pbs", "qsub", "qdel", "qselect"

    def __init__(self, user):
        self.replay = PbsReplay(user)
        self.replay.jobs = {}
        self.variables = {
            "PBS_JOBID": "7.ctl",
            "PBS_NODEFILE": str(user.folder / user.commands(["localhost"], "nodes")),
        }
        super().__init__(user)

    def mend(self):
        self.replay.show()
        self.replay.on("qsub", f"{ACCEPT}; echo 7.ctl")
        self.replay.on("qselect", once_submitted(Reply("7.ctl\n")))
        self.replay.on("qstat -E", self.listing())

    def listing(self, number=1, **changes):
        return listing("Jobs", {"7.ctl": as_pilot(waiting_job(**changes), f"{self.prefix}{number}")})


class SlurmScene(Scene):
    system, submit, cancel, poll = "slurm", "sbatch", "scancel", "squeue --all --me"

    def __init__(self, user):
        self.replay = Replay(user)
        self.variables = {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_CPUS_PER_NODE": "4", "SLURM_JOB_ID": "7"}
        super().__init__(user)

    def mend(self):
        for command in ("scontrol", "squeue", "scancel"):
            self.replay.on(command, Reply())
        self.replay.on("scontrol show partition", recorded("slurm/show-partition"))
        self.replay.on("sinfo", Reply("n1|idle|0/4/0/4|4096|0|(null)|(null)|(null)\n"))
        self.replay.on("sbatch", f"{ACCEPT}; echo 7")
        self.replay.on("squeue --me", once_submitted(self.listing()))

    def listing(self, number=1, state="PENDING", reason="Priority"):
        return Reply(f"{self.prefix}{number}|7|{state}|N/A|N/A|{reason}\n")


def test_no_failure_of_pbs_drops_or_doubles_a_pilot(user):
    scene = PbsScene(user)
    scene.start()
    good, down = scene.listing(), recorded("openpbs/err-down-qstat")
    odd = "".join(recorded("openpbs/json-odd-values").stdout.splitlines(keepends=True)[1:-1])
    for reply in [
        down,
        recorded("openpbs/err-unknown-job-in-list")._replace(stdout=good.stdout),
        Reply(good.stdout.replace('"PBS_O_HOME"', f'{odd}"PBS_O_HOME"')),
        Reply(good.stdout[:900]),
        Reply(),
    ]:
        scene.suffer("qstat -E", reply)
    scene.suffer("qselect", down._replace(stdout=""))
    scene.suffer("pbsnodes", recorded("openpbs/err-down-pbsnodes"))
    scene.suffer("qstat", down)
    assert "cannot connect to server" in scene.launcher.output()
    assert not scene.replay.calls("qdel")
    scene.assert_it_runs_once(submissions=1)


def test_no_failure_of_slurm_drops_or_doubles_a_pilot(user):
    scene = SlurmScene(user)
    scene.start()
    scene.suffer("squeue --me", recorded("slurm/err-down-squeue"))
    scene.suffer("squeue --me", recorded("slurm/err-unknown-job"))
    scene.suffer("sinfo", recorded("slurm/err-down-sinfo"))
    scene.suffer("scontrol", recorded("slurm/err-unknown-job-scontrol"))
    assert "Unable to contact slurm controller" in scene.launcher.output()
    assert not scene.replay.calls("scancel")
    scene.assert_it_runs_once(submissions=1)


@pytest.mark.parametrize(("kind", "name"), [(PbsScene, "openpbs/err-down-qsub"), (SlurmScene, "slurm/err-down-sbatch")])
def test_a_submission_that_was_taken_before_the_server_went_is_adopted(user, kind, name):
    scene = kind(user)
    scene.replay.on(scene.submit, f"{ACCEPT}; {recorded(name).script}")
    scene.start()
    scene.replay.await_calls(scene.poll, 4)
    scene.assert_it_runs_once(submissions=1)


@pytest.mark.parametrize("name", ["unknown-job", "finished-job"])
def test_a_job_that_pbs_has_forgotten_is_replaced_once_and_runs_nothing_if_it_starts_after_all(user, name):
    scene = PbsScene(user)
    gone = recorded(f"openpbs/err-{name}")
    scene.replay.on("qstat -E", f'[ -e "$HOME/script1" ] || {{ {gone.script}; }}; {scene.listing(2).script}')
    scene.start()
    until(lambda: scene.submissions == 2)
    scene.run_job(0)
    assert not user.lines("ran")
    scene.assert_it_runs_once(submissions=2, job=1)


@pytest.mark.parametrize(
    ("kind", "name"), [(PbsScene, "openpbs/err-queue-limit"), (SlurmScene, "slurm/err-queue-full-retries")]
)
def test_a_full_queue_is_waited_out(user, kind, name):
    scene, full = kind(user), recorded(name)._replace(stdout="", status=1)
    scene.replay.on(scene.submit, f'[ -e "$HOME/full" ] || {{ touch "$HOME/full"; {full.script}; }}; {ACCEPT}; echo 7')
    scene.replay.on("qstat -E" if kind is PbsScene else "squeue --me", once_submitted(scene.listing(2)))
    scene.start()
    scene.assert_it_runs_once(submissions=2)
    assert "the queue is full for now" in scene.launcher.output()


@pytest.mark.parametrize(
    ("kind", "name"), [(PbsScene, "openpbs/err-over-walltime"), (SlurmScene, "slurm/err-over-time-limit-enforced")]
)
def test_a_refusal_ends_the_run_with_the_schedulers_words_and_keeps_the_payload(user, kind, name):
    scene = kind(user)
    scene.replay.on(scene.submit, recorded(name))
    assert recorded(name).stderr.strip() in " ".join(user("run", "work.txt", code=1).stderr.split())
    assert user.counts() == {"ready": 1}


@pytest.mark.parametrize("kind", [PbsScene, SlurmScene])
def test_a_job_that_can_never_run_is_cancelled_before_another_is_submitted(user, kind):
    scene = kind(user)
    if kind is PbsScene:
        reason = re.search("comment = (.*)", recorded("openpbs/too-many-nodes").stdout)[1]
        scene.replay.on("qstat -E", scene.listing(comment=reason))
        scene.replay.on("qdel", recorded("openpbs/err-down-qdel"))
    else:
        _, state, reason = recorded("slurm/after-controller-restart").stdout.splitlines()[0].split()
        scene.replay.on("squeue --me", once_submitted(scene.listing(1, state, reason)))
        scene.replay.on("scancel", recorded("slurm/err-down-scancel"))
    scene.start()
    scene.replay.await_calls(scene.cancel, 3)
    assert scene.submissions == 1
    scene.replay.on(
        scene.cancel, recorded("openpbs/err-unknown-job-qdel" if kind is PbsScene else "slurm/err-unknown-job-scancel")
    )
    until(lambda: f"will never start it: {reason}" in scene.launcher.output())
    assert "failed" not in user.counts()
