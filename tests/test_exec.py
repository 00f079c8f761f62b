"""`gapfit exec`, as a user calls it."""

import os
import signal

import psutil
import pytest
from helpers import is_alive, until
from test_processes import SPRAWL, sprawl

from gapfit.launcher.groups.arguments import read_arguments
from gapfit.payload.errors import InputError
from gapfit.payload.model import Part


def test_it_takes_mpiexecs_options_however_few_the_cores(user):
    show = "sh", "-c", 'echo "$A $B $0 $(pwd)"'
    first, rest = ["-env", "A", "one two", "-wdir", "/", *show, "--help"], ["-n", 11, *show, "-n"]
    done = user("exec", "-host", "localhost", "--label", "-genv", "B", "b", *first, ":", *rest)
    assert set(done.stdout.splitlines()) == {"[0] one two b --help /"} | {
        f"[{rank}]  b -n {user.folder}" for rank in range(1, 12)
    }
    assert os.listdir(user.folder) == []


def test_it_passes_on_a_large_input_and_output(user):
    text = "".join(f"{n}\n" for n in range(400_000))
    assert user("exec", "-n", 2, "cat", stdin=text).stdout == text


def test_it_returns_the_status_of_the_rank_that_failed(user):
    done = user("exec", "sleep", "600", ":", "sh", "-c", "echo why >&2; exit 5", code=5)
    assert done.stderr == "why\ngapfit: rank 1: exit status 5\n"


def test_a_missing_program_or_host_starts_nothing(user):
    assert "nonesuch: No such file" in user("exec", "touch", "ran", ":", "nonesuch", code=127).stderr
    assert "'far' is not among the hosts" in user("exec", "touch", "ran", ":", "-host", "far", "true", code=2).stderr
    assert not (user.folder / "ran").exists()


def test_ctrl_c_is_forwarded_and_a_second_one_ends_the_group(user):
    loop = "trap 'echo >> heard' INT; echo >> ready; while :; do sleep 0.1; done"
    run = user.background("exec", "-n", 2, "bash", "-c", loop)
    until(lambda: len(user.lines("ready")) == 2)
    run.send_signal(signal.SIGINT)
    until(lambda: len(user.lines("heard")) == 2)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert not user.processes()


@pytest.mark.parametrize("victim", ["exec", "guardian"])
def test_a_crash_leaves_no_descendant(user, victim):
    user.env["TMPDIR"] = str(user.folder)
    run = user.background("exec", "bash", "-c", f"echo $PPID > guardian; {SPRAWL}; wait")
    pids = sprawl(user)
    psutil.Process(run.pid if victim == "exec" else int(user.lines("guardian")[0])).kill()
    assert run.wait() != 0
    until(lambda: not any(map(is_alive, pids)) and not user.processes())


def test_a_reader_that_leaves_ends_the_group(user):
    assert user.shell("bash", "-c", "gapfit exec -n 2 yes | head -1").stdout == "y\n"
    assert not user.processes()


def test_a_closed_input_is_an_empty_one(user):
    assert user.shell("bash", "-c", "gapfit exec wc -c <&-").stdout == "0\n"


def test_hosts_are_counted_as_mpiexec_counts_them():
    assert read_arguments(["-host", "a:2,b", "-env", "X=1", "p"]).parts == [Part(["p"], 3, {"X": "1"}, None, [*"aab"])]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "a program is missing"),
        ("a :", "a program is missing"),
        ("-n 0 a", "give a count of processes"),
        ("-n", "-n needs a value"),
        ("-env A", "needs a name and a value"),
        ("-wdirr x a", "no option -wdirr"),
        ("--stdin 2 -n 2 a", "a rank from 0 to 1"),
    ],
)
def test_a_bad_command_line_names_its_fault(words, cause):
    with pytest.raises(InputError, match=cause):
        read_arguments(words.split()).payload()


def test_two_mpi_programs_on_one_host_share_no_memory_and_leave_none_when_killed(user):
    code = "from mpi4py import MPI; import time; MPI.COMM_WORLD.Barrier(); print('up', flush=True); time.sleep(600)"
    runs = [user.background("exec", "-n", 2, "python", "-c", code) for _ in range(2)]
    until(lambda: all(run.output().count("up") == 2 for run in runs))
    ranks = [process for process in user.processes(code) if "PMI_RANK" in process.environ()]
    files = {part.path for rank in ranks for part in rank.memory_maps() if part.path.startswith("/dev/shm/mpich_shm")}
    assert len(files) == 2
    for run in runs:
        run.terminate()
        run.wait()
    assert not any(map(os.path.exists, files))
