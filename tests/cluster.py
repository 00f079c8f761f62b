"""A real Slurm on this host, in a network namespace of its own."""

import os
import shutil
import subprocess

from helpers import ROOT, User, until

TESTBED = ROOT / "tests/testbeds/slurm-testbed"


def why_not():
    if not all(shutil.which(program, path="/usr/sbin:/usr/bin") for program in ("slurmctld", "slurmd", "munged")):
        return "needs Slurm: install the packages slurm-wlm and munge"
    return "needs root, to start a private Slurm" if os.geteuid() else None


class Cluster:
    def __init__(self, folder, programs, configuration):
        folder.chmod(0o755)
        self._folder = folder / "slurm"
        self.testbed("start", env=os.environ | {"SLURM_TESTBED_CONF": configuration})
        self.user, self.other, self.root = (self._user(folder, name, programs) for name in ("nobody", "daemon", "root"))

    def _user(self, folder, name, programs):
        home = folder / name
        (home / "bin").mkdir(parents=True)
        shutil.chown(home, name)
        # Scripts in its own bin come first, so that a test can count or spoil the scheduler's commands.
        return User(home, ["bash", TESTBED, "run", self._folder, name], f"{home}/bin:{programs}")

    def testbed(self, verb, *arguments, **options):
        subprocess.run(["bash", TESTBED, verb, self._folder, *arguments], check=True, **options)

    def stop(self):
        self.testbed("stop")
        self.user.clean_up()

    def configure(self, **values):
        self.user.settings(**{"system": "slurm", "budget_node_hours": 1000, "poll": "1s", "min_time": "1m"} | values)

    def wrap(self, program, script):
        """Put a script in front of one of Slurm's commands, which it can call as $real."""
        self.user.write(f"bin/{program}", f"#!/bin/bash\nreal=/usr/bin/{program}\n{script}\n")
        (self.user.folder / "bin" / program).chmod(0o755)

    def occupy(self, *options, running=True, user=None):
        """A job, by default another user's. Returns its id."""
        job = (
            (user or self.other)
            .shell("sbatch", "--parsable", "-o", "/dev/null", *options, "--wrap", "sleep 3600")
            .stdout.strip()
        )
        if running:
            until(lambda: self.field(job, "%T") == "RUNNING")
        return job

    def control(self, words):
        return self.root.shell("scontrol", *words.split()).stdout

    def field(self, job, code):
        return self.root.shell("env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", "-j", job, "-o", code).stdout.strip()

    def pilots(self, states="PENDING,RUNNING", code="%i"):
        return self.root.shell("squeue", "-h", "-u", "nobody", "-t", states, "-S", "i", "-o", code).stdout.splitlines()

    def staircase_scene(self):
        """Leaves 4 nodes free for 5 minutes, 3 for 10 and 1 for good. Returns the waiting job."""
        reservation = "reservationname=maintenance starttime=now+5minutes duration=60 nodes=n8 users=root flags=maint"
        self.root.shell("scontrol", "create", "reservation", *reservation.split())
        self.occupy("--exclusive", "-w", "n[1-2]", "-t", "20")
        self.occupy("--exclusive", "-w", "n[3-4]", "-t", "10")
        big = self.occupy("--exclusive", "-N", "4", "-t", "30", running=False)
        until(lambda: self.field(big, "%Y") == "n[3-6]")
        return big
