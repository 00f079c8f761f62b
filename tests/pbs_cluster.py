"""A real OpenPBS on this host, in a network namespace of its own."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from helpers import ROOT, User, until

TESTBED = ROOT / "tests/testbeds/openpbs-testbed"
_SCHEDULER = "/var/spool/ctl/sched_priv"


def epoch(text):
    return time.mktime(time.strptime(text))


class PbsCluster:
    def __init__(self, folder, programs):
        folder.chmod(0o755)
        self._folder, self._programs = folder / "pbs", programs
        self.testbed("start")
        self.user, self.other, self.root = map(self._user, ("alice", "bob", "root"))
        self.undo = contextlib.ExitStack()

    def _user(self, name):
        folder = Path(tempfile.mkdtemp(dir=self._folder.parent))
        (folder / "bin").mkdir()
        os.chown(folder, (self._folder / "home" / name).stat().st_uid if name != "root" else 0, -1)
        # Scripts in its own bin come first, so that a test can count or spoil the scheduler's commands.
        prefix = ["bash", TESTBED, "run", self._folder, name, "bash", "-c", 'PATH=$0:$PATH exec "$@"', folder / "bin"]
        return User(folder, prefix, self._programs)

    def testbed(self, verb, *arguments):
        subprocess.run(["bash", TESTBED, verb, self._folder, *arguments], check=True)

    def reset(self):
        for log in [*self.user.folder.glob("background*.log"), *self.user.folder.glob("*/pilots/*/log")]:
            print(f"{log}:\n{log.read_text()}")  # shown if the test failed
        self.user.clean_up()
        self.root.shell(
            "bash", "-c", "qselect | xargs -r qdel; pbs_rstat -B | cut -d' ' -f3 | xargs -r pbs_rdel", code=None
        )
        until(lambda: not self.jobs() and not self.root.shell("pbs_rstat", "-B").stdout)
        self.undo.close()
        self.user = self._user("alice")

    @contextlib.contextmanager
    def down(self):
        self.testbed("server", "down")
        try:
            yield
        finally:
            self.testbed("server", "up")
            until(lambda: "down" not in self.root.shell("pbsnodes", "-l").stdout)

    def qmgr(self, command, undo=None):
        self.root.shell("qmgr", "-c", command)
        if undo:
            self.undo.callback(self.qmgr, undo)

    def strict_ordering(self, value):
        edit = f"sed -i 's/^strict_ordering.*/strict_ordering: {value} ALL/' {_SCHEDULER}/sched_config"
        self.root.shell("bash", "-c", f"{edit}; kill -HUP $(cat {_SCHEDULER}/sched.lock)")

    def configure(self, **values):
        self.user.settings(**{"system": "pbs", "budget_node_hours": 1000, "poll": "1s", "min_time": "1m"} | values)

    def jobs(self, *options):
        return json.loads(self.root.shell("qstat", *options, "-f", "-F", "json").stdout).get("Jobs", {})

    def job(self, number):
        return self.jobs("-x", number)[number]

    def pilots(self, states="QHRSE"):
        """This user's, oldest first."""
        prefix, jobs = self.user.json("status")["pilot_prefix"], self.jobs("-x").values()
        return [job for job in jobs if job["Job_Name"].startswith(prefix) and job["job_state"] in states]

    def workers(self):
        """A job gets none of its submitter's variables, so they are known by their folder."""
        commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
        here = str(self.user.folder)
        return [it for it, words in commands if words[4:5] == ["gapfit.pilot"] and words[5].startswith(here)]

    def occupy(self, select, minutes, *options, running=True, place="scatter:excl"):
        """Another user's job. Returns its id."""
        shape = f"select={select},place={place},walltime={minutes}:00"
        argv = ["-f", "-o", "/dev/null", "-j", "oe", "-l", shape, *options, "--", "/bin/sleep", "3600"]
        number = self.other.shell("qsub", *argv).stdout.strip()
        if running:
            self.await_running(number)
        return number

    def await_running(self, number):
        until(lambda: self.job(number)["job_state"] == "R")

    def planned(self, number):
        return until(lambda: self.job(number).get("estimated"))

    def staircase_scene(self):
        """Leaves 4 nodes free for 5 minutes, 3 for 10 and 1 for good. Returns the waiting job."""
        start = time.strftime("%Y%m%d%H%M.%S", time.localtime(time.time() + 300))
        self.other.shell("pbs_rsub", "-I", 30, "-R", start, "-D", 3600, "-l", "select=ncpus=4:host=n8,place=excl")
        self.occupy("ncpus=4:host=n1+ncpus=4:host=n2", 20)
        self.occupy("ncpus=4:host=n3+ncpus=4:host=n4", 10)
        self.planned(big := self.occupy("4:ncpus=4", 30, running=False))
        return big
