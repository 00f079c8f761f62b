"""Another package adds a back end through the entry point `gapfit.batch`."""

import pytest

BACK_END = '''
import subprocess

from gapfit.launcher.batch.base import BatchSystem, Job, JobState
from gapfit.launcher.pilots.launch import job_script
from gapfit.launcher.planner.model import Machine, Step, View

class Tiny(BatchSystem):
    """One node, which is this host."""

    started = {}

    def machine(self):
        return Machine([Step(1, 2)], queue="only", trims=False)

    def view(self, prefix, *, queue=False):
        return View([] if self.jobs(prefix) else [Step(1, 2)])

    def jobs(self, prefix):
        return {name: Job(str(it.pid), JobState.RUNNING) for name, it in self.started.items() if it.poll() is None}

    def submit(self, order):
        script = job_script("tiny", self.settings, order.folder, order.nodes, cores=order.cores, seconds=order.seconds)
        self.started[order.name] = subprocess.Popen(["bash", "-c", script], stdin=subprocess.DEVNULL)
        return str(self.started[order.name].pid)

    def cancel(self, names):
        for name in self.started.keys() & names:
            self.started[name].terminate()
'''


def install(user, code):
    """As pip would lay it out."""
    user.write("lib/tiny/__init__.py", code)
    user.write("lib/tiny/tiny.sh.j2", '{% extends "base.sh.j2" %}{% block mpi %}touch ~/used\n{% endblock %}')
    user.write("lib/gapfit_tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: gapfit-tiny\nVersion: 1.0\n")
    user.write("lib/gapfit_tiny-1.0.dist-info/entry_points.txt", "[gapfit.batch]\ntiny = tiny:Tiny\n")
    user.env["PYTHONPATH"] = str(user.folder / "lib")
    user.settings(system="tiny", budget_node_hours=100, poll="1s")


def test_a_campaign_runs_on_a_plug_in_with_its_own_template(user):
    install(user, BACK_END)
    user("run", user.commands(["true"] * 3))
    assert user.counts() == {"finished": 3}
    assert (user.folder / "used").exists()
    user.settings(system="tinny")
    assert "did you mean `tiny`?" in user("gaps", code=2).stderr


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import no_such_module", "cannot be loaded (ModuleNotFoundError: No module named 'no_such_module')"),
        ("Tiny = 3", "is not a subclass of gapfit.launcher.batch.base.BatchSystem"),
        (BACK_END.replace("def cancel", "def end"), "lacks the methods cancel"),
    ],
    ids=["import", "type", "method"],
)
def test_a_broken_plug_in_is_named_with_the_cause(user, code, cause):
    install(user, code)
    message = f"gapfit.toml:2: the back end 'tiny' (tiny:Tiny) {cause}: mend or reinstall gapfit-tiny"
    assert message in user("run", user.commands(["true"]), code=2).stderr
