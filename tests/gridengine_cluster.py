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
            reason = "needs root, and the packages gridengine-master, gridengine-exec and python3-venv"
            (pytest.fail if os.environ.get("REQUIRE_GRIDENGINE") else pytest.skip)(reason)
        programs = request.getfixturevalue("public_programs")
        folder = Path(tempfile.mkdtemp(dir=request.getfixturevalue("public")))
        folder.chmod(0o755)
        self.folder = folder / "sge"
        request.addfinalizer(lambda: self.testbed("stop"))
        self.testbed("start")
        self.user, self.other, self.root = (self._user(folder, name, programs) for name in ("nobody", "daemon", "root"))

    def _user(self, folder, name, programs):
        home = folder / name
        (home / "bin").mkdir(parents=True)
        shutil.chown(home, name)
        return User(home, ["bash", TESTBED, "run", self.folder, name], f"{home}/bin:{programs}")

    def testbed(self, verb, *arguments):
        subprocess.run(["bash", TESTBED, verb, self.folder, *arguments], check=True)

    def configure(self, **values):
        self.user.settings(**{"system": "gridengine", "budget_node_hours": 99, "poll": "1s", "min_time": "1m"} | values)

    def change(self, show, modify, **values):
        """Edit one of the master's configurations, as `qconf SHOW` prints it and `qconf MODIFY` reads it."""
        text = self.root.shell("qconf", *show.split()).stdout
        for name, value in values.items():
            text, found = re.subn(rf"^{name} .*$", f"{name} {value}", text, flags=re.MULTILINE)
            assert found, name
        self.root.shell("qconf", modify, self.root.write("global", text))

    def add_environment(self, name, rule):
        self.change("-sp mpi", "-Ap", pe_name=name, allocation_rule=rule)
        self.root.shell("qconf", "-aattr", "queue", "pe_list", name, "all.q")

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
