"""`gapfit simulate` on generated logs. Its figures are worked out again from the schedule that it writes."""

import csv
import random
from statistics import fmean

import pytest

NODES = 32


def swf(count):
    """Returns the log, and each job's submit time."""
    draw, now, lines, submits = random.Random(1), 0, [f"; MaxNodes: {NODES}", f"; MaxProcs: {2 * NODES}"], []
    for number in range(count):
        now += draw.randrange(1, 2800)
        run, cores = draw.randrange(60, 7200), draw.choice([1, 2, 3, 8, 8, 16, 32, 64])
        lines.append(f"{number} {now} -1 {run} {cores} -1 -1 {cores} {run * draw.randrange(1, 4)}" + " -1" * 9)
        submits.append(now)
    return "\n".join(lines), submits


def schedule(user, name):
    spans = {"native": [], "pilot": [], "work": []}
    for row in csv.DictReader(user.lines(name)):
        spans[row["kind"]].append((row["id"], int(row["nodes"]), float(row["start"]), float(row["end"])))
    return spans


@pytest.mark.parametrize(("count", "warm_up"), [(450, 200), (150, 0)])
def test_the_figures_follow_from_the_schedules(user, count, warm_up):
    text, submits = swf(count)
    log = user.write("log.swf", text)
    none = user.json("simulate", log, "--policy", "none", "--schedule", "none.csv")
    report = user.json("simulate", log, "--mix", "long", "--schedule", "long.csv")
    before, after, run = schedule(user, "none.csv"), schedule(user, "long.csv"), report["simulation"]
    opens, closes = submits[warm_up], submits[-1]

    def hours(spans):
        return sum(nodes * max(min(end, closes) - max(start, opens), 0) for _, nodes, start, end in spans) / 3600

    def wait(spans, weighted):
        jobs = [
            (start - submits[int(name)], nodes) for name, nodes, start, _ in spans["native"] if int(name) >= warm_up
        ]
        return fmean([wait for wait, _ in jobs], [nodes if weighted else 1 for _, nodes in jobs])

    assert (len(before["native"]), before["pilot"], before["work"], run["warm_up"]) == (count, [], [], warm_up)
    idle, offered = (NODES * (closes - opens) / 3600 - hours(spans["native"]) for spans in (before, after))
    kept, held = hours(after["work"]), hours(after["pilot"])
    assert 0 < kept < held
    assert run["harvest"] == pytest.approx(100 * (kept - (offered - idle)) / idle, abs=0.01)
    assert run["waste"] == pytest.approx(100 * (held - kept) / idle, abs=0.01)
    for name, weighted in (("wait", False), ("wide_wait", True)):
        assert run[name]["percent"] == pytest.approx(
            100 * (wait(after, weighted) / wait(before, weighted) - 1), abs=0.01
        )
    found = [report["node_hours"][name] for name in ("offered", "charged", "harvested", "wasted")]
    assert found == pytest.approx([offered, held, kept, held - kept], abs=0.01)
    assert sum(report["idle"].values()) == pytest.approx(offered - held, abs=0.01)
    assert [sum(step) for step in report["timeline"]] == pytest.approx([NODES] * len(report["timeline"]), abs=0.02)
    assert (none["simulation"]["harvest"], none["node_hours"]["offered"]) == (0, pytest.approx(idle))


def test_a_saved_run_reports_as_it_did_when_it_ran(user):
    log = user.write("log.swf", swf(60)[0] + "\n60 0 -1 0 1 -1 -1 1 60")
    printed = user("simulate", log, "--save", "run.json", "--html", "first.html").stdout
    for text in ("Harvest", "with pilots", "noisy", "too few for a warm-up", "1 with no run time", "Given back"):
        assert text in printed
    assert user("report", "run.json", "--html", "second.html").stdout == printed
    assert user.lines("first.html") == user.lines("second.html")
    assert user.json("report", "run.json") == user.json("simulate", log)
    assert not (user.folder / ".gapfit").exists()


def test_never_giving_back_makes_others_wait(user):
    log = user.write("log.swf", swf(150)[0])
    polite, rude = user.json("simulate", log), user.json("simulate", log, "--policy", "no-yield")
    assert (polite["pilots_given_back"] > 0, rude["pilots_given_back"]) == (True, 0)
    assert rude["simulation"]["wait"]["with_pilots"] > polite["simulation"]["wait"]["with_pilots"]


def test_only_settings_that_are_named_count_and_never_their_budget(user):
    log = user.write("log.swf", swf(60)[0])
    plain = user.json("simulate", log)
    user.settings(system="slurm", budget_node_hours=1, mode="queue", max_pilots=1, max_nodes=1)
    assert user.json("simulate", log) == plain
    assert user.json("simulate", log, "--seed", 1)["node_hours"] != plain["node_hours"]
    small = user.json("simulate", log, "--config", "gapfit.toml")
    assert max(pilots for _, pilots, _ in small["timeline"]) == 1
    assert small["node_hours"]["charged"] > 1


def test_sacct_through_a_pipe_and_its_ids_stay_text(user):
    names = ["=1+1", '@a,"b"', "7_2"]
    rows = [f"{name}|{1700000000 + 600 * n}|10:00|20:00|2" for n, name in enumerate(names)]
    piped = "\n".join(["JobID|Submit|Elapsed|Timelimit|NNodes", *rows])
    user("simulate", "-", "--nodes", 4, "--schedule", "out.csv", stdin=piped)
    assert [span[0] for span in schedule(user, "out.csv")["native"]] == ["'=1+1", '\'@a,"b"', "7_2"]


def test_a_log_with_no_stretch_to_measure_or_too_much_load_says_so(user):
    log = user.commands([f"{number} 0 -1 600 4 -1 -1 4 600" for number in range(3)], "log.swf")
    done = user("simulate", log, "--nodes", 4, "--html", "page.html")
    assert "n/a" in done.stdout
    assert "300% of the machine" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mix", "mixd"], "did you mean `mixed`"),
        (["--policy", "greedy"], "choose from gapfit, no-yield, none"),
        (["--schedule", "./log.swf"], "would be overwritten"),
        (["--save", "out", "--html", "missing/page.html"], "cannot write missing/page.html"),
    ],
)
def test_bad_options_change_nothing(user, arguments, message):
    text = swf(5)[0]
    assert message in user("simulate", user.write("log.swf", text), *arguments, code=2).stderr
    assert {path.name: path.read_text() for path in user.folder.iterdir()} == {"log.swf": text}
