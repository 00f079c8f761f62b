"""A real OpenPBS is held to the contract, with real faults."""

import contextlib

import pytest
from contract import Bed, Contract

pytestmark = pytest.mark.xdist_group("installed")


@pytest.fixture
def bed(pbs):
    @contextlib.contextmanager
    def full():
        pbs.qmgr("set queue workq max_queued='[u:PBS_GENERIC=0]'")
        yield
        pbs.qmgr("unset queue workq max_queued")

    held, refused = {"submit_args": ["-h"]}, {"submit_args": ["-l", "licences=1"]}
    return Bed(pbs.user, system="pbs", nodes=8, cores=4, held=held, refused=refused, down=pbs.down, full=full)


class TestPbs(Contract):
    pass
