"""A real Slurm is held to the contract. Its faults are its own recorded words."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster
from contract import Bed, Contract, stand_in
from replay import recorded

pytestmark = pytest.mark.xdist_group("installed")


@pytest.fixture(scope="module")
def bed(cluster_programs, public):
    cluster = Cluster(Path(tempfile.mkdtemp(dir=public)), cluster_programs, "")
    user = cluster.user

    @contextlib.contextmanager
    def down():  # the real clients would each wait nine seconds
        with contextlib.ExitStack() as stack:
            for program in ("sinfo", "squeue", "sbatch", "scancel"):
                stack.enter_context(stand_in(user, program, recorded(f"slurm/err-down-{program}").script))
            yield

    full = recorded("slurm/err-queue-full-retries")._replace(stdout="", status=1)  # its last sbatch alone
    yield Bed(
        user,
        system="slurm",
        nodes=8,
        cores=4,
        held={"submit_args": ["--hold"]},
        refused={"submit_args": ["--licenses=none"]},
        down=down,
        full=lambda: stand_in(user, "sbatch", full.script),
    )
    cluster.stop()


class TestSlurm(Contract):
    pass
