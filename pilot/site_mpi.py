"""A group that the site's own launcher starts, for an MPI that does not speak PMI-1.

The launcher runs one script as every rank. That looks up its rank, and becomes that rank's command, with the
directory, variables, CPUs and GPUs that the pilot would have given it.
"""

import os
import re
import shlex

from gapfit.payload.model import Payload, Streams
from gapfit.pilot.libc import Env
from gapfit.pilot.spawn import Step

# A launcher needs to know the job. The variables of the pilot's own step would shape the new one.
_JOB = re.compile(rb"SLURM_(JOB_?ID|JOB_(NODELIST|NUM_NODES|CPUS_PER_NODE)|NODELIST|CONF|JWT|CLUSTER_NAME)|PBS_|SGE_")
_GRID_ENGINE = (b"JOB_ID", b"PE_HOSTFILE", b"ARC")
_BESIDE = {
    b"SLURM_OVERLAP": b"1",
    b"SLURM_WHOLE": b"1",
    b"SLURM_CPU_BIND": b"none",
    # Open MPI, before 5 and since, counts a node's slots by the scheduler's tasks and not by its cores.
    b"OMPI_MCA_rmaps_base_oversubscribe": b"1",
    b"PRTE_MCA_rmaps_default_mapping_policy": b"slot:oversubscribe",
}
ROOT = "GAPFIT_RANK_PID"
_RANK = "${OMPI_COMM_WORLD_RANK:-${PALS_RANKID:-${ALPS_APP_PE:-${PMI_RANK:-$SLURM_PROCID}}}}"


def as_text(line: str) -> str:
    """So that it can travel, whatever its bytes."""
    return os.fsencode(line).decode("latin-1")


def _words(env: Env) -> list[str]:
    return [os.fsdecode(name + b"=" + value) for name, value in env.items()]


def rank_line(step: Step, inherited: Env, cpus: set[int]) -> str:
    own = _words({name: value for name, value in step.env.items() if inherited.get(name) != value})
    pin = f"taskset -c {','.join(map(str, sorted(cpus)))} " if cpus else ""
    # `env` would take a program with `=` in its name for one more variable.
    command = shlex.join([*own, "/usr/bin/nice", "-n0", "--", *step.argv])
    return f'cd {shlex.quote(step.cwd)} && exec {pin}env -- "$@" {ROOT}=$$ {command}'


def redirection(payload: Payload, rank: int, stdin: str | None, sandbox: str) -> str:
    source = f" <{shlex.quote(stdin or os.devnull)}"
    if payload.streams == Streams.LOCAL:
        return f"{source} >>{shlex.quote(f'{sandbox}/stdout.{rank}')} 2>>{shlex.quote(f'{sandbox}/stderr.{rank}')}"
    if payload.streams == Streams.LABELLED:
        label = f"sed -u -e 's/^/[{rank}] /' -e 'a\\'"  # the second ends an unfinished line
        return f"{source} 2> >({label} >&2) > >({label})"
    return source


def write_script(sandbox: str, inherited: Env, lines: dict[str, str]) -> str:
    """It holds the submitter's environment, which not every launcher passes on, so only its owner may read it."""
    script, common = f"{sandbox}/.gapfit-ranks", as_text(shlex.join(_words(inherited)))
    cases = "".join(f"{rank}) {line};;\n" for rank, line in lines.items())
    unknown = '*) echo "gapfit: the launcher did not tell this process its rank" >&2; exit 1;;'
    with open(os.open(script, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="latin-1") as file:
        file.write(f"set -- {common}\ncase {_RANK} in\n{cases}{unknown}\nesac\n")
    return script


def _placement(launcher: str, hosts: list[str]) -> list[str]:
    if os.path.basename(launcher) != "srun":
        return ["-n", str(len(hosts)), "--host", ",".join(hosts)]
    names = ",".join(host.partition(".")[0] for host in hosts)  # Slurm knows a node by its short name
    where = [f"--ntasks={len(hosts)}", "--distribution=arbitrary", f"--nodelist={names}"]
    return [*where, "--kill-on-bad-exit=1", "--export=ALL"]


def launcher_step(payload: Payload, base: Env, cwd: str, hosts: list[str], script: str) -> Step:
    """`hosts` has each rank's."""
    job = {name: value for name, value in os.environb.items() if _JOB.match(name) or name in _GRID_ENGINE}
    if cpus := job.get(b"SLURM_JOB_CPUS_PER_NODE"):
        job[b"SLURM_TASKS_PER_NODE"] = cpus
    env = _BESIDE | base | job | {name.encode(): value.encode() for name, value in payload.env.items()}
    argv = [*payload.launcher, *_placement(payload.launcher[0], hosts), "/bin/bash", "--norc", script]
    return Step(argv, cwd, env, ours=False)
