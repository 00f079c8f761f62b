"""The command that starts a pilot, and a pilot's processes on this host."""

import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Literal

lazy import psutil

from gapfit.launcher.settings import Settings
from gapfit.payload.environment import outside_job, outside_mpi
from gapfit.payload.errors import GapfitError
from gapfit.workspace.process import Process
lazy from gapfit.launcher.batch import templates
lazy from gapfit.pilot.setups import setup_script

LOG, EXITED = "log", "exited"
_MODULE = "gapfit.pilot"
# A tied pilot stops when its standard input closes. So does a direct one, which also takes its orders there, and
# answers on its standard output.
Tie = Literal["", "tied", "direct"]


def bundled_mpiexec() -> str:
    """The mpich wheel installs it beside the library that mpi4py will load: <prefix>/bin, as to <prefix>/lib."""
    spec = importlib.util.find_spec("mpi4py")
    if spec and spec.origin and (path := Path(spec.origin).parents[4] / "bin/mpiexec").exists():
        return str(path)
    raise GapfitError("the mpich package's mpiexec is missing: reinstall gapfit, or set `mpi_launcher`")


def _setup(settings: Settings) -> str:
    library = f"export MPI4PY_LIBMPI={shlex.quote(settings.mpi_library)}\n" if settings.mpi_library else ""
    return (setup_script(settings.setup) if settings.setup else "") + library


def _pilot(folder: str) -> list[str]:
    return [sys.executable, "-P", "-Xutf8", "-m", _MODULE, folder]


def quote(*words: str) -> str:
    """For bash, on one line: a scheduler would take a later one that starts with #PBS for a directive."""
    return shlex.join(words).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")


def job_script(system: str, settings: Settings, folder: str, nodes: int, **values: object) -> str:
    """`values` are `cores`, `seconds` and the template's own variables, passed through `quote`. See base.sh.j2."""
    common = {
        "nodes": nodes,
        "cores": 1,
        "end": "",
        "flags": f"memory={settings.memory}" if settings.memory else "",
        "log": quote(f"{folder}/{LOG}"),
        "mark": quote(f"{folder}/{EXITED}"),
        "setup": f"eval {quote(setup)}" if (setup := _setup(settings)) else "",
        "launcher": quote(*settings.mpi_launcher or [bundled_mpiexec(), "-ppn", "1"]),
        "bundled": not settings.mpi_launcher,
        "pilot": quote(*_pilot(folder)),
    }
    values["seconds"] = int(float(str(values.get("seconds", 0))))  # bash has only whole numbers
    return templates.render(system, settings.template if system == settings.system else None, common | values)


def _start(argv: list[str], env: dict[bytes, bytes], folder: str, tie: Tie) -> subprocess.Popen[bytes]:
    """In its own session, so that Ctrl-C reaches only us."""
    stdin = subprocess.PIPE if tie else subprocess.DEVNULL
    with open(f"{folder}/{LOG}", "ab") as log:
        # Other nodes need not see a direct pilot's folder.
        cwd, stdout = ("/", subprocess.PIPE) if tie == "direct" else (folder, log.fileno())
        return subprocess.Popen(argv, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=log, start_new_session=True)


def start_here(
    settings: Settings, folder: str, cores: list[int], end: float | None, tie: Tie
) -> subprocess.Popen[bytes]:
    """A pilot whose workers are all on this host. A single one needs no MPI launcher."""
    argv = [*_pilot(folder), ",".join(map(str, cores)), str(end or "-"), *tie.split()]
    if len(cores) > 1:
        launcher = settings.mpi_launcher or [bundled_mpiexec(), "-launcher", "fork", "-hosts", "localhost"]
        argv = [*launcher, "-n", str(len(cores)), *argv]
    if settings.setup or settings.mpi_library:
        argv = ["bash", "--norc", "-c", f'{_setup(settings)}exec "$@"', "bash", *argv]
    # Shared memory only: the ranks then open no network port, and start sooner.
    return _start(argv, {b"UCX_TLS": b"self,sm"} | outside_job(), folder, tie)


def start_across(
    system: str, settings: Settings, folder: str, cores: list[int], end: float | None, tie: Tie
) -> subprocess.Popen[bytes]:
    """A pilot on every node of the allocation that this process runs in."""
    script = job_script(
        system, settings, folder, len(cores), cores=",".join(map(str, cores)), end=end or "-", flags=tie
    )
    return _start(["bash", "--norc", "-c", script], outside_mpi(), folder, tie)


def survivors(folder: str) -> list[Process]:
    """This pilot's workers and guardians on this host. Its payloads are gone when they are."""
    found = ((process.pid, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    return [Process.of(pid) for pid, words in found if folder in words and any(_MODULE in word for word in words)]


def last_words(folder: str) -> str:
    """The end of a pilot's log, for a message."""
    path = Path(folder, LOG)
    if not path.exists():
        return f"it wrote no log, so perhaps its nodes cannot see {folder}"
    lines = [line.strip() for line in path.read_text(errors="replace").splitlines() if line.strip(" =")]
    ours = [line for line in lines if line.startswith("gapfit:")]
    return f"{'; '.join(ours[:1] or lines[-3:]) or 'its log is empty'} (see {path})"
