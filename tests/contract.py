"""What every back end must do. To hold one to it, subclass Contract and give it a fixture `bed` that yields a Bed.

The back end runs in a process of the bed's user, so its commands may be a real scheduler's or stand-ins.
"""

import base64
import contextlib
import functools
import itertools
import pickle
import shutil
import subprocess
import time
import weakref

import pytest
from helpers import until

from gapfit.launcher.batch.base import BatchError, JobState, NoCommandError, Order, QueueFullError, RefusedError
from gapfit.launcher.settings import Settings
from gapfit.pilot.grant import parse_cores

# One process serves all calls, since imports are most of their cost. Each call gets a new back end.
_DRIVER = """
import base64, os, pickle, sys
from gapfit.launcher.batch.systems import open_batch
from gapfit.payload.errors import FieldError, GapfitError
usual = dict(os.environ)
for line in sys.stdin:
    settings, method, arguments, options, env = pickle.loads(base64.b64decode(line))
    os.environ.clear()
    os.environ.update(usual | env)
    try:
        result = getattr(open_batch(settings), method)(*arguments, **options)
    except GapfitError as error:
        result = GapfitError(f"{error.field}: {error}") if isinstance(error, FieldError) else error
    print(base64.b64encode(pickle.dumps(result)).decode(), flush=True)
"""
# In place of mpiexec: it notes its arguments in the pilot's folder, and runs until a file appears there.
_LAUNCHER = """
for word; do [[ -d $word ]] && folder=$word; done
echo "the launcher ran"
printf '%s\\0' "$@" >"$folder/part" && mv "$folder/part" "$folder/arguments"
until [[ -e $folder/go ]]; do sleep 0.1; done
"""
_PREFIXES = (f"gapfit-c{number:05}-" for number in itertools.count())


class Bed:
    """A scheduler with no other jobs, and someone who may use it.

    user           a helpers.User
    nodes, cores   what the machine has
    held           settings with which a job is accepted and stays queued
    refused        settings with which a job is refused
    down, full     context managers, in which the server does not answer, and takes no more jobs
    runs           False for a fake that never runs the job script
    settings       any others, `system` among them
    """

    def __init__(self, user, *, nodes, cores, held, refused, down, full, runs=True, **settings):
        self.user, self.nodes, self.cores, self.runs = user, nodes, cores, runs
        self.held, self.refused, self.down, self.full = held, refused, down, full
        self.settings = {"mpi_launcher": ["bash", "-c", _LAUNCHER, "launcher"]} | settings

    @functools.cached_property
    def _driver(self):
        argv, pipe = [*self.user.prefix, "python", "-c", _DRIVER], subprocess.PIPE
        driver = subprocess.Popen(argv, cwd=self.user.folder, env=self.user.env, stdin=pipe, stdout=pipe, bufsize=0)
        weakref.finalize(self, driver.communicate)
        return driver

    def ask(self, method, *arguments, settings=None, env=None, **options):
        """Call one of the back end's methods."""
        call = Settings(**self.settings | (settings or {})), method, arguments, options, env or {}
        self._driver.stdin.write(base64.b64encode(pickle.dumps(call)) + b"\n")
        answer = self._driver.stdout.readline()
        assert answer, "the back end crashed: see its stderr"
        if isinstance(result := pickle.loads(base64.b64decode(answer)), Exception):
            raise result
        return result

    def order(self, name, folder="", nodes=1):
        path = self.user.folder / f"{name}{folder}"
        path.mkdir()
        shutil.chown(path, self.user.folder.stat().st_uid)
        return Order(name, str(path), nodes, self.cores, 600.0)

    def live(self, prefix):
        return {name: job for name, job in self.ask("jobs", prefix).items() if not job.state.ended}

    def await_running(self, prefix, name):
        return until(lambda: (job := self.live(prefix).get(name)) and job.state == JobState.RUNNING and job)

    def free(self, prefix):
        return sum(step.nodes for step in self.ask("view", prefix).steps)


@contextlib.contextmanager
def stand_in(user, program, script):
    """For a while, a script comes before one of the scheduler's commands. `bin` must be first on the user's PATH."""
    path = user.folder / user.write(f"bin/{program}", f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    try:
        yield
    finally:
        path.unlink()


class Contract:
    @pytest.fixture
    def prefix(self, bed):
        yield (prefix := next(_PREFIXES))
        bed.ask("cancel", list(bed.live(prefix)))
        until(lambda: not bed.live(prefix))

    def test_it_knows_the_machine_and_that_it_is_free(self, bed, prefix):
        assert bed.ask("answers")
        assert bed.ask("allocation") is None
        machine = bed.ask("machine")
        assert [(size.nodes, size.cores) for size in machine.sizes] == [(bed.nodes, bed.cores)]
        until(lambda: bed.free(prefix) == bed.nodes)
        view = bed.ask("view", prefix, queue=True)
        assert {(step.cores, step.until) for step in view.steps} == {(bed.cores, None)}
        assert view.queue is None or not view.queue.waiting
        assert bed.ask("jobs", prefix) == {}

    def test_a_queued_job_is_found_and_cancelled_by_its_name_alone(self, bed, prefix):
        ids = {name: bed.ask("submit", bed.order(name), settings=bed.held) for name in (f"{prefix}1", f"{prefix}10")}
        jobs = bed.ask("jobs", prefix)
        assert {name: job.id for name, job in jobs.items()} == ids
        assert {job.state for job in jobs.values()} == {JobState.QUEUED}
        assert bed.ask("jobs", "gapfit-another-") == {}
        bed.ask("cancel", [f"{prefix}2", f"{prefix}1"])
        until(lambda: list(bed.live(prefix)) == [f"{prefix}10"])
        bed.ask("cancel", [f"{prefix}1"])
        assert list(bed.live(prefix)) == [f"{prefix}10"]

    def test_a_running_job_takes_its_nodes_and_can_be_trimmed_and_cancelled(self, bed, prefix):
        bed.ask("submit", bed.order(name := f"{prefix}1"))
        job = bed.await_running(prefix, name)
        assert job.start == pytest.approx(time.time(), abs=120)
        assert job.end is None or job.end - job.start == pytest.approx(600, abs=2)
        assert bed.free(prefix) == bed.nodes - 1
        if bed.ask("machine").trims:
            bed.ask("trim", name, 300.0)
            assert bed.live(prefix)[name].end - job.start == pytest.approx(300, abs=2)
        else:
            with pytest.raises(RefusedError):
                bed.ask("trim", name, 300.0)
        bed.ask("cancel", [name])
        until(lambda: not bed.live(prefix))
        assert {job.state for job in bed.ask("jobs", prefix).values()} <= {JobState.REMOVED, JobState.EXITED}

    @pytest.mark.parametrize("odd", ["", " é'\"$(touch hit)`touch hit`;%j:a,b\n#PBS -h\n#SBATCH -H\n#$ -h\n"])
    def test_the_job_starts_the_launcher_with_what_was_granted_and_ends(self, bed, prefix, odd):
        if not bed.runs:
            pytest.skip("this stand-in runs no job script")
        order = bed.order(name := f"{prefix}1", odd, nodes := min(2, bed.nodes))
        folder = bed.user.folder / f"{name}{odd}"
        bed.ask("submit", order)
        until((folder / "arguments").exists)
        words = (folder / "arguments").read_text().split("\0")[:-1]
        assert words[words.index("-n") + 1] == str(nodes)
        assert (words[-3], parse_cores(words[-2])) == (order.folder, [bed.cores] * nodes)
        assert 480 < float(words[-1]) - time.time() <= 601
        (folder / "go").touch()
        until(lambda: not bed.live(prefix))
        assert {job.state for job in bed.ask("jobs", prefix).values()} <= {JobState.EXITED}
        until(lambda: (folder / "log").exists() and "the launcher ran" in (folder / "log").read_text())
        assert not (folder / "exited").exists()
        assert not list(bed.user.folder.rglob("hit"))

    def test_a_refusal_and_a_full_queue_are_told_apart(self, bed, prefix):
        with pytest.raises(RefusedError):
            bed.ask("submit", bed.order(f"{prefix}1"), settings=bed.refused)
        with bed.full(), pytest.raises(QueueFullError):
            bed.ask("submit", bed.order(f"{prefix}2"))
        assert bed.ask("jobs", prefix) == {}

    def test_a_server_that_is_down_is_neither_an_empty_answer_nor_a_refusal(self, bed, prefix):
        bed.ask("submit", bed.order(name := f"{prefix}1"), settings=bed.held)
        calls = [("jobs", prefix), ("view", prefix), ("submit", bed.order(f"{prefix}2")), ("cancel", [name])]
        with bed.down():
            assert bed.ask("answers")
            for call in calls:
                with pytest.raises(BatchError) as caught:
                    bed.ask(*call)
                assert not isinstance(caught.value, RefusedError | QueueFullError | NoCommandError), call
        assert list(bed.live(prefix)) == [name]

    def test_missing_commands_are_named(self, bed, prefix):
        with pytest.raises(NoCommandError, match="cannot run"):
            bed.ask("jobs", prefix, env={"PATH": "/nowhere"})
