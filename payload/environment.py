"""Which variables belong to an enclosing batch job or MPI job, or are credentials, and so must not be handed on."""

import os
import re

from gapfit.payload.model import Origin

_SCHEDULER = re.compile(rb"SLURM_|SLURMD_|SRUN_|PBS_|SGE_|(PE_HOSTFILE|NSLOTS|NHOSTS|NQUEUES)$")
# A program that inherits these joins the outer MPI job, and hangs it. The user's own MPI options stay.
_MPI = re.compile(
    rb"PMI_|PMIX_|PRTE_|HYDI_|HYDRA_(BOOTSTRAP|LAUNCHER_EXTRA)|MPI_LOCAL|MPIR_CVAR_CH3_INTERFACE"
    rb"|OMPI_(COMM_WORLD|UNIVERSE|APP_CTX|NUM_APP|FIRST_RANKS|COMMAND|ARGV|FILE_LOCATION|MCA_(orte|ess|pmix))"
)
_OURS = re.compile(rb"GAPFIT_(TOKEN|ID|ATTEMPT|SANDBOX|SUBMIT_DIR)$")
# Stagers use these, on the login node.
_CREDENTIALS = re.compile(
    rb"(BEARER_TOKEN(_FILE)?|(X509_USER|RUCIO_CLIENT)_(PROXY|CERT|KEY)"
    rb"|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|SECURITY_TOKEN))$"
)
_BASIC = re.compile(rb"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|MODULEPATH|MODULESHOME|CONDA_EXE")
# These say how to reach the cluster, not which job we are in.
_CLUSTER = (b"SLURM_CONF", b"SLURM_CONF_SERVER", b"SLURM_JWT")


def outside_mpi() -> dict[bytes, bytes]:
    """Our environment, fit for starting a new MPI job."""
    dropped = (_MPI, _OURS, _CREDENTIALS)
    return {name: value for name, value in os.environb.items() if not any(kind.match(name) for kind in dropped)}


def outside_job() -> dict[bytes, bytes]:
    """Our environment, fit for submitting a new batch job."""
    return {name: value for name, value in outside_mpi().items() if name in _CLUSTER or not _SCHEDULER.match(name)}


def remote_origin() -> Origin:
    """What a source's payloads start with. They are others' code, so they get little, and no folder but their own."""
    return Origin("", {name: value for name, value in os.environb.items() if _BASIC.fullmatch(name)})


def current_origin() -> Origin:
    """What the payloads of a submission from this process start with."""
    env = {name: value for name, value in outside_job().items() if name not in _CLUSTER}
    # PBS sets both to the job's cores on the node. Each payload would start that many threads.
    if b"PBS_JOBID" in os.environb and env.pop(b"NCPUS", None) == env.get(b"OMP_NUM_THREADS", b""):
        del env[b"OMP_NUM_THREADS"]
    return Origin(os.getcwd(), env)
