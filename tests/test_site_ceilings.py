"""What the site's rules make of a launcher's settings."""

import json
import os
import pwd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapfit.launcher.rules import ceilings, torque
from gapfit.launcher.rules.ceilings import hold
from gapfit.launcher.rules.model import Refusal
from gapfit.launcher.rules.reader import load_rules
from gapfit.launcher.settings import Cap, Settings

ME = pwd.getpwuid(os.getuid()).pw_name


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("GAPFIT_SITE", str(path := tmp_path / "site.toml"))

    def ruling(rules, default_queue=None, system="slurm", **settings):
        path.write_text(rules)
        return hold(Settings(system=system, **settings), default_queue)

    return ruling


def test_only_the_default_file_may_be_missing(tmp_path, monkeypatch):
    monkeypatch.delenv("GAPFIT_SITE", raising=False)
    monkeypatch.setattr(ceilings, "DEFAULT_FILE", str(path := tmp_path / "site.toml"))
    assert hold(Settings(), None) == ceilings.Ruling(Settings(), None, [])
    path.symlink_to("gone")
    assert "No such file" in hold(Settings(), None).paused
    monkeypatch.setenv("GAPFIT_SITE", str(tmp_path / "other.toml"))
    assert "other.toml: No such file" in hold(Settings(), None).paused


def test_a_pause_comes_and_goes_with_the_file(site):
    assert site('[launcher]\npaused = true\nreason = "Lustre is slow"').paused.endswith("site.toml: Lustre is slow")
    assert "site.toml:2: unknown rule `pause`: did you mean `paused`?" in site("[launcher]\npause = true").paused
    assert site("[launcher]\npaused = false").paused is None


@pytest.mark.parametrize(
    ("rule", "name", "beyond", "held", "within"),
    [
        ('min_poll = "1m"', "poll", 5, 60, 90),
        ("max_pilots = 10", "max_pilots", 11, 10, 9),
        ("max_queued = 2", "max_queued", None, 2, 1),
        ("max_queued = 8", "max_queued", 9, 8, None),
        ("max_submissions = 6", "max_submissions", 7, 6, 5),
        ("max_staging_out = 2", "max_staging_out", 3, 2, 1),
        ("max_nodes = 8", "max_nodes", 9, 8, 7),
        ('max_time = "1h"', "max_time", 3601, 3600, 600),
        ('yield_grace = "0s"', "yield_grace", 1, 0, 0),
        ('start_timeout = "1m"', "start_timeout", 61, 60, 59),
        ("budget_node_hours = 50", "budget_node_hours", None, 50, 0),
        ('mode = "backfill"', "mode", "queue", "backfill", "backfill"),
        ("yield = true", "yields", False, True, True),
        ("yield = true", "mode", "queue", "backfill", "backfill"),
    ],
)
def test_a_ceiling_changes_only_what_is_beyond_it(site, rule, name, beyond, held, within):
    ruling = site(f"[launcher]\n{rule}", **{name: beyond})
    assert (getattr(ruling.settings, name), ruling.paused, len(ruling.notes)) == (held, None, 1)
    assert site(f"[launcher]\n{rule}", **{name: within}) == ceilings.Ruling(Settings(system="slurm", **{name: within}))


def test_limits_of_the_queue_that_pilots_go_to(site):
    rules = '[queue.debug]\nmax_walltime = "2m"\nmax_nodes = 2'
    assert site(rules, "debug", min_nodes=4).notes == [
        "the site sets `min_nodes` to 2",
        "the site sets `max_nodes` to 2",
        "the site sets `min_time` to 2m",
        "the site sets `max_time` to 2m",
    ]
    assert site(rules, "debug", queue="batch").notes == []
    assert site(rules, queue="batch,debug").settings.max_nodes == 2


def test_caps_by_size_are_merged(site):
    rules = 'limits = [{ max_nodes = 4, max_walltime = "1h" }, { max_nodes = 16, max_walltime = "6h" }]'
    assert site(rules, limits=[Cap(8, 7200)]).settings.limits == [Cap(4, 3600), Cap(8, 7200), Cap(16, 21600)]


@pytest.mark.parametrize(
    ("rules", "refused", "reason", "accepted"),
    [
        ('require = ["account"]', {}, "set `account` under [batch]", {"account": "abc"}),
        ("min_nodes = 8", {"max_nodes": 4}, "at least 8 nodes", {"max_nodes": 8}),
        ('submit_with = "msub"', {"system": "torque"}, "only through msub", {"system": "slurm"}),
        ("max_nodes = 2", {"submit_args": ["--nodes=9"]}, "'--nodes=9' in", {"submit_args": ["-A", "abc"]}),
        (
            "[queue.debug]\nmax_nodes = 2",
            {"system": "pbs", "submit_args": ["-q", "debug"]},
            "'-q' in",
            {"system": "pbs", "submit_args": ["-p", "-5"]},
        ),
    ],
)
def test_a_launcher_pauses_if_no_pilot_could_pass(site, rules, refused, reason, accepted):
    assert reason in site(rules, **refused).paused
    assert site(rules, **refused).clashes
    assert not site(f"{rules}\n[launcher]\npaused = true", **refused).clashes
    assert site(rules, **accepted).paused is None


def test_a_default_meets_a_requirement_and_brings_its_limits(site):
    ruling = site('require = ["account"]\ndefaults.account = "abc"\n[account.abc]\nmax_nodes = 3')
    assert (ruling.paused, ruling.settings.account, ruling.settings.max_nodes) == (None, "abc", 3)


NODES, MINUTES = st.integers(1, 6), st.integers(1, 6)
TIMES = MINUTES.map("{}m".format)
QUEUES, ACCOUNTS = st.sampled_from(["a", "b"]), st.sampled_from(["x", "y"])
SCOPES = st.fixed_dictionaries(
    {},
    optional={
        "require": st.lists(st.sampled_from(["walltime", "nodes", "queue", "account", "name"]), max_size=2),
        "min_nodes": st.integers(1, 2),
        "max_nodes": st.integers(2, 6),
        "max_walltime": TIMES,
        "limits": st.lists(st.fixed_dictionaries({"max_nodes": NODES, "max_walltime": TIMES}), max_size=3),
        "defaults": st.fixed_dictionaries({}, optional={"queue": QUEUES, "account": ACCOUNTS}),
    },
)
TABLES = ["", "[queue.a]", "[queue.b]", "[account.x]", f'[user."{ME}"]']


@given(
    scopes=st.tuples(*[SCOPES] * len(TABLES)),
    queue=st.none() | QUEUES,
    account=st.none() | ACCOUNTS,
    default_queue=st.none() | QUEUES,
    caps=st.lists(st.tuples(NODES, MINUTES), max_size=2),
)
def test_the_filter_accepts_every_shape_that_is_left(tmp_path_factory, scopes, queue, account, default_queue, caps):
    path = tmp_path_factory.getbasetemp() / "drawn.toml"
    lines = []
    for header, scope in zip(TABLES, scopes, strict=True):
        lines += [header, *(f"{key} = {json.dumps(value, separators=(',', '='))}" for key, value in scope.items())]
    path.write_text("\n".join(lines))
    limits = [Cap(nodes, 60 * minutes) for nodes, minutes in sorted(caps)]
    own = Settings(system="torque", queue=queue, account=account, max_nodes=7, max_time=420, limits=limits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAPFIT_SITE", str(path))
        ruling = hold(own, default_queue)
    held, rules = ruling.settings, load_rules(str(path))

    def longest(settings, nodes):
        return int(
            min(settings.max_time, next((cap.max_time for cap in settings.limits if nodes <= cap.max_nodes), 420))
        )

    def accepted(nodes, seconds):
        words = ["-N", "pilot", "-l", f"nodes={nodes},walltime={seconds}"]
        words += ["-q", held.queue] * bool(held.queue) + ["-A", held.account] * bool(held.account)
        try:
            return torque.apply(rules, b"true\n", words, print) == b"true\n"
        except Refusal:
            return False

    if ruling.paused:
        assert "must name its" in ruling.paused
        return
    for nodes in range(held.min_nodes, held.max_nodes + 1):
        seconds = longest(held, nodes)
        assert accepted(nodes, seconds)
        assert seconds <= longest(own, nodes)
        if held.queue or not default_queue:  # nothing was taken away without cause
            assert seconds == longest(own, nodes) or not accepted(nodes, seconds + 1)
    assert held.min_time <= max(longest(held, nodes) for nodes in range(held.min_nodes, held.max_nodes + 1))
