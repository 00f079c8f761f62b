import pytest

from gapfit.launcher.batch.slurm_nodes import Wishes, expand, parse_nodes, satisfies
from gapfit.launcher.settings import Settings

SINFO = """\
Maintenance on Tuesday | see the status page
c1|idle|0/64/0/64|256000|0|(null)|(null)|cpu,milan
g1|mix|8/56/0/64|512000|8000|gpu:a100:4(S:0-1),tmp:100G|gpu:a100:1(IDX:0),tmp:0|gpu,milan
g1|mix|8/56/0/64|512000|8000|gpu:a100:4(S:0-1),tmp:100G|gpu:a100:1(IDX:0),tmp:0|gpu,milan
g2|idle|0/32/0/32|128000|0|gpu:v100:2|gpu:v100:0(IDX:N/A)|gpu
broken|idle|
"""


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({}, "c1 g1 g2"),
        ({"cores": 48}, "c1 g1"),
        ({"gpus": 3}, "g1"),
        ({"memory": 200 * 2**30}, "c1 g1"),
        ({"submit_args": ["--mem=300G", "--qos", "low"]}, "g1"),
        ({"submit_args": ["--gres", "gpu:v100"]}, "g2"),
        ({"submit_args": ["--gres=tmp:50G,gpu:2"]}, "g1"),
        ({"submit_args": ["--gpus-per-node=a100:4"]}, "g1"),
        ({"submit_args": ["-Cgpu", "--exclude=g[2-9]", "--exclusive"]}, "g1"),
    ],
)
def test_which_nodes_the_settings_allow(settings, allowed):
    wishes = Wishes(Settings(**settings))
    assert [node.name for node in parse_nodes(SINFO) if wishes.allow(node)] == allowed.split()


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [("a", True), ("c", False), ("a&c", False), ("c|a", True), ("a|c&d", False), ("a|(c&d)", True),
     ("[c|b]", True), ("a*2,b", True), ("!c", True), ("a&!b", False)],
)  # fmt: skip
def test_constraints(constraint, holds):
    assert satisfies(constraint, frozenset("ab")) == holds


def test_host_lists():
    assert expand("n[08-10],x") == {"n08", "n09", "n10", "x"}
    assert expand("(null)") == expand("n[") == set()
