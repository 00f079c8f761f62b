"""A group that the site's own launcher starts, for an MPI that does not speak PMI-1.

The launcher runs one script as every rank. That looks up its rank, and becomes that rank's command, with the
directory, variables, CPUs and GPUs that the pilot would have given it.
"""

import os
import re
import shlex

from gapfit.payload.model import ALL_RANKS, Payload, Streams
from gapfit.pilot.spawn import Env, Step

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
_RANK = "${OMPI_COMM_WORLD_RANK:-${PALS_RANKID:-${ALPS_APP_PE:-${PMI_RANK:-$SLURM_PROCID}}}}"


def rank_line(step: Step, inherited: Env, cpus: set[int]) -> str:
    own = [os.fsdecode(name + b"=" + value) for name, value in step.env.items() if inherited.get(name) != value]
    pin = ["taskset", "-c", ",".join(map(str, sorted(cpus)))] if cpus else []
    line = f"cd {shlex.quote(step.cwd)} && exec {shlex.join([*pin, 'env', '--', *own, 'nice', '-n0', *step.argv])}"
    return os.fsencode(line).decode("latin-1")  # it travels as text, whatever its bytes


def redirection(streams: Streams, rank: int, sandbox: str) -> str:
    if streams == Streams.LOCAL:
        stdout, stderr = (
            os.fsencode(shlex.quote(f"{sandbox}/{log}.{rank}")).decode("latin-1") for log in ("stdout", "stderr")
        )
        return f" >>{stdout} 2>>{stderr}"
    label = f"sed -u 's/^/[{rank}] /'"
    return f" 2> >({label} >&2) > >({label})" if streams == Streams.LABELLED else ""


def _placement(payload: Payload, hosts: list[str]) -> list[str]:
    count, names = str(len(hosts)), ",".join(hosts)
    match os.path.basename(payload.launcher[0]):
        case "srun":
            reader = "all" if payload.stdin_rank == ALL_RANKS else payload.stdin_rank
            where = [f"--ntasks={count}", "--distribution=arbitrary", f"--nodelist={names}"]
            return [*where, f"--input={reader}", "--kill-on-bad-exit=1", "--export=ALL"]
        case _:
            return ["-n", count, "--host", names]


def launcher_step(payload: Payload, base: Env, cwd: str, hosts: list[str], lines: dict[str, str], sandbox: str) -> Step:
    """`hosts` has each rank's, and `lines` each rank's line of the script."""
    script = f"{sandbox}/.gapfit-ranks"
    cases = "".join(f"{rank}) {line};;\n" for rank, line in lines.items())
    with open(script, "w", encoding="latin-1") as file:
        file.write(
            f'case {_RANK} in\n{cases}*) echo "gapfit: the launcher did not tell its rank" >&2; exit 1;;\nesac\n'
        )
    job = {name: value for name, value in os.environb.items() if _JOB.match(name) or name in _GRID_ENGINE}
    if cpus := job.get(b"SLURM_JOB_CPUS_PER_NODE"):
        job[b"SLURM_TASKS_PER_NODE"] = cpus
    env = _BESIDE | base | job | {name.encode(): value.encode() for name, value in payload.env.items()}
    return Step([*payload.launcher, *_placement(payload, hosts), "/bin/bash", "--norc", script], cwd, env, ours=False)
