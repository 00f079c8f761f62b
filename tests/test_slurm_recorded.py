"""The Slurm back end alone, on recorded output."""

import re

import pytest
from replay import Replay, Reply, recorded

from gapfit.launcher.batch.base import JobState, Order, RefusedError
from gapfit.launcher.batch.slurm import Slurm
from gapfit.launcher.settings import Settings


@pytest.fixture
def site(user, monkeypatch):
    replay = Replay(user)
    replay.on("scontrol", Reply())
    replay.on("scontrol show partition", recorded("slurm/show-partition"))
    monkeypatch.setenv("PATH", user.env["PATH"])
    return replay


@pytest.mark.parametrize(
    "name", ["bad-partition", "bad-time", "over-node-limit-enforced", "over-time-limit-enforced", "timemin-above-time"]
)
def test_each_recorded_refusal_is_final(site, name):
    site.on("sbatch", recorded(f"slurm/err-{name}"))
    with pytest.raises(RefusedError, match="sbatch: error"):
        Slurm(Settings(system="slurm")).submit(Order("gapfit-a-1", "/w", 1, 4, 600.0))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("finished-jobs", [JobState.EXITED] * 3), ("after-controller-restart", [JobState.UNRUNNABLE] * 2)],
)
def test_recorded_states_and_reasons_are_understood(site, name, expected):
    rows = re.findall(r"^(\d+) +([A-Z]+) +(?:\d+ +)?(\w+)", recorded(f"slurm/{name}").stdout, re.MULTILINE)
    site.on("squeue", Reply("".join(f"gapfit-a-{n}|{n}|{state}|N/A|N/A|{reason}\n" for n, state, reason in rows)))
    assert [job.state for job in Slurm(Settings(system="slurm")).jobs("gapfit-a-").values()] == expected
