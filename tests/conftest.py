import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster, why_not
from helpers import ROOT, User
from hypothesis import settings
from pbs_cluster import PbsCluster

pytest.register_assert_rewrite("contract")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture
def user(tmp_path):
    someone = User(tmp_path)
    yield someone
    someone.clean_up()


@pytest.fixture(scope="session")
def public():
    """A folder that every user can read, as pytest's own are not."""
    with tempfile.TemporaryDirectory(prefix="gapfit-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def source(public):
    """A copy of the checkout, so that a build leaves nothing in it."""
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return Path(shutil.copytree(ROOT, public / "source", ignore=ignored))


def install(folder, *requirements):
    python = os.path.realpath(sys.executable)  # a link to it may lie where a testbed's users cannot look
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True, umask=0o022)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", *requirements], check=True, umask=0o022)
    return folder / "bin"


@pytest.fixture(scope="session")
def wheel(public, source):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", public, source], check=True)
    return next(public.glob("gapfit-*.whl"))


@pytest.fixture(scope="session")
def public_programs(request, public):
    """gapfit, installed where a testbed's unprivileged users can run it. TEST_PROGRAMS names one that already is."""
    if ready := os.environ.get("TEST_PROGRAMS"):
        return Path(ready)
    return install(public / "cluster-venv", request.getfixturevalue("wheel"))


@pytest.fixture(scope="session")
def cluster_programs(request):
    if reason := why_not():
        if os.environ.get("REQUIRE_SLURM"):
            pytest.fail(reason)
        pytest.skip(reason)
    return request.getfixturevalue("public_programs")


@pytest.fixture
def cluster(cluster_programs, public, request):
    """A fresh Slurm of eight nodes. Lines for slurm.conf can be given as the fixture's parameter."""
    started = Cluster(Path(tempfile.mkdtemp(dir=public)), cluster_programs, getattr(request, "param", ""))
    yield started
    started.stop()


@pytest.fixture(scope="session")
def pbs_server(request, public):
    """One OpenPBS of eight nodes for all tests, since it is slow to start."""
    if not os.environ.get("PBS_EXEC") or os.geteuid():
        pytest.skip("needs root, and PBS_EXEC naming an installed OpenPBS")
    started = PbsCluster(Path(tempfile.mkdtemp(dir=public)), request.getfixturevalue("public_programs"))
    yield started
    started.testbed("stop")


@pytest.fixture
def pbs(pbs_server):
    """That OpenPBS, with no jobs, and a user in a new folder."""
    yield pbs_server
    pbs_server.reset()
