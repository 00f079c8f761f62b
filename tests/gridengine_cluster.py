"""A real Grid Engine on this host: four hosts of four slots, in namespaces of their own."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import ROOT, User, until

TESTBED = ROOT / "tests/testbeds/gridengine-testbed"


class Grid:
    def __init__(self, request):
        daemons = all(os.path.exists(f"/usr/lib/gridengine/sge_{name}") for name in ("qmaster", "execd"))
        if not daemons or os.geteuid():
            reason = "needs root, and the packages gridengine-master and gridengine-exec"
            (pytest.fail if os.environ.get("REQUIRE_GRIDENGINE") else pytest.skip)(reason)
        self._programs = request.getfixturevalue("public_programs")
        folder = Path(tempfile.mkdtemp(dir=request.getfixturevalue("public")))
        folder.chmod(0o755)
        self.folder = folder / "sge"
        request.addfinalizer(lambda: self.testbed("stop"))
        self.testbed("start")
        self.user, self.other, self.root = map(self._user, ("nobody", "daemon", "root"))
        self.undo = contextlib.ExitStack()

    def _user(self, name):
        home = Path(tempfile.mkdtemp(dir=self.folder.parent))
        (home / "bin").mkdir()
        shutil.chown(home, name)
        return User(home, ["bash", TESTBED, "run", self.folder, name], f"{home}/bin:{self._programs}")

    def reset(self):
        """No jobs, the first configuration, and a user in a new folder."""
        self.user.clean_up()
        self.root.shell("qdel", "-f", "-u", "*", code=None)
        self.undo.close()
        until(lambda: not self.states("*") and not self.root.shell("qselect", "-qs", "dE", code=None).stdout)
        self.user = self._user("nobody")

    def administer(self, command, undo):
        self.root.shell(*command.split())
        self.undo.callback(self.root.shell, *undo.split())

    def testbed(self, verb, *arguments):
        subprocess.run(["bash", TESTBED, verb, self.folder, *arguments], check=True)

    def configure(self, **values):
        self.user.settings(**{"system": "gridengine", "budget_node_hours": 99, "poll": "1s", "min_time": "1m"} | values)

    def change(self, show, modify, **values):
        """Edit one of the master's configurations, as `qconf SHOW` prints it and `qconf MODIFY` reads it."""
        self.undo.callback(self._load, modify, self._edited(show))
        self._load(modify, self._edited(show, **values))

    def _edited(self, show, **values):
        text = self.root.shell("qconf", *show.split()).stdout
        for name, value in values.items():
            text, found = re.subn(rf"^{name} .*$", f"{name} {value}", text, flags=re.MULTILINE)
            assert found, name
        return text

    def _load(self, option, text):
        self.root.shell("qconf", option, self.root.write("global", text))

    def add_environment(self, name, rule):
        self._load("-Ap", self._edited("-sp mpi", pe_name=name, allocation_rule=rule))
        # A deleted job goes on naming it for a while, even once qstat no longer shows that job.
        self.undo.callback(until, lambda: self.root.shell("qconf", "-dp", name, code=None).returncode == 0)
        self.administer(f"qconf -aattr queue pe_list {name} all.q", f"qconf -dattr queue pe_list {name} all.q")

    @contextlib.contextmanager
    def down(self):
        self.testbed("master", "down")
        try:
            yield
        finally:
            self.testbed("master", "up")

    def occupy(self, options, running=True):
        """Another user's job. Returns its id."""
        words = ["qsub", "-terse", "-cwd", "-o", "/dev/null", "-j", "y", "-b", "y", *options.split(), "sleep", "3600"]
        job = self.other.shell(*words).stdout.strip().partition(".")[0]
        if running:
            until(lambda: self.states("daemon")[job] == "r")
        return job

    def states(self, user="nobody"):
        return {it[0]: it[4] for it in map(str.split, self.root.shell("qstat", "-u", user).stdout.splitlines()[2:])}

    def planned_start(self, job):
        path = self.folder / "default/common/schedule"
        starts = re.findall(rf"^{job}:1:RESERVING:(\d+):", path.read_text(), re.MULTILINE) if path.exists() else []
        return int(starts[-1]) if starts else None
