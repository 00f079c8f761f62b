#!/usr/bin/env python3
"""Replay a stretch of a scheduler's log on the Slurm testbed and in the simulator, and compare the harvests.

Run it as root, on a quiet host, from an environment that every user can read. Exits 1 if they differ by over 10 points.

Slurm's limits are whole minutes however fast the log is played, so a start-up of 60 s cannot be scaled with the rest.
Instead the simulator is given the scaled jobs, with the testbed's own delays and rounding.
"""

import argparse
import math
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from msgspec.structs import replace

from gapfit.launcher.planner.plan import plan
from gapfit.launcher.settings import load_settings
from gapfit.launcher.simulator.engine import Delays, replay
from gapfit.launcher.simulator.logs import read_log
from gapfit.launcher.simulator.mixes import Mix
from gapfit.launcher.simulator.model import LoggedJob, Span
from gapfit.payload.errors import InputError

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from cluster import Cluster, why_not

NODES, CORES = 8, 4
TOLERANCE = 10
SHORTEST_JOB = 2.0  # Slurm takes about this long to start and end one
SPREAD = 0.25
SEEDS = 5
PASS = 1  # seconds between the scheduler's passes, the launcher's polls, and the moments at which Slurm plans starts
SCHEDULER = f"SchedulerParameters=bf_interval={PASS},bf_resolution={PASS},sched_interval={PASS},batch_sched_delay=0"
DELAYS = Delays(boot=2.0, lag=2.0, save=0.0)


def scaled(log, first, hours, seconds):
    """Each job keeps its share of the machine's node-hours, so one that is rounded up to a node runs for less time."""
    jobs, speed = [], hours * 3600 / seconds
    for job in log.jobs[first:]:
        if (submit := (job.submit - log.jobs[first].submit) / speed) > seconds:
            break
        nodes = max(round(exact := job.nodes * NODES / log.nodes), 1)
        factor = exact / nodes / speed
        if job.run * factor >= SHORTEST_JOB:
            jobs.append(LoggedJob(submit, job.id, nodes, job.run * factor, math.ceil(job.request * factor / 60) * 60))
    return [job._replace(submit=job.submit - jobs[0].submit) for job in jobs]


def stamped(name, seconds):
    """A sleep that leaves a line if it is not cut short."""
    return f"began=$(date +%s.%N) && sleep {seconds:.2f} && echo {name} 1 $began $(date +%s.%N) >>~/spans"


def spans(user, zero):
    rows = map(str.split, user.lines("spans"))
    return [Span(name, int(nodes), float(start) - zero, float(end) - zero) for name, nodes, start, end in rows]


def run_live(cluster, jobs, mix):
    """Others' jobs and the kept work, up to the last submission."""
    user, other, closes, (usual,) = cluster.user, cluster.other, jobs[-1].submit, mix.means
    draw = random.Random(1).uniform
    count = max(math.ceil(4 * NODES * closes / usual), 1000)  # demand never runs out
    lengths = [usual * draw(1 - SPREAD, 1 + SPREAD) for _ in range(count)]
    work = user.commands(stamped(number, length) for number, length in enumerate(lengths))
    user("submit", work, "--cores", CORES, "--time", f"{usual * (1 + SPREAD)}s")
    user("launcher", "start")
    zero, runs = time.time(), {job.id: job.run for job in jobs}
    for job in jobs:
        time.sleep(max(zero + job.submit - time.time(), 0))
        shape = "--exclusive", f"--nodes={job.nodes}", f"--time={job.request // 60}"
        begun = f"echo {job.id} {job.nodes} $(date +%s.%N) inf >>~/spans"
        other.shell("sbatch", "--output=/dev/null", *shape, f"--wrap={begun}; sleep {job.run:.2f}")
    user("launcher", "stop", "--cancel")
    natives = [span._replace(end=span.start + runs[span.id]) for span in spans(other, zero)]
    return natives, [span for span in spans(user, zero) if span.end <= closes]


def node_seconds(rows, closes):
    return sum(row.nodes * max(min(row.end, closes) - max(row.start, 0), 0) for row in rows)


def compare(jobs, mix, folder):
    closes = jobs[-1].submit
    cluster = Cluster(folder, Path(sys.executable).parent, SCHEDULER)
    try:
        cluster.configure(poll=f"{PASS}s", budget_node_hours="unlimited", max_submissions=100_000)
        settings = load_settings(str(cluster.user.folder / "gapfit.toml"))
        alone = node_seconds(replay(jobs, NODES, settings, None, 0).natives, closes)
        idle = NODES * closes - alone
        print(
            f"{len(jobs)} jobs in {closes:.0f} s leave {idle / (NODES * closes):.0%} of {NODES} nodes idle", flush=True
        )
        if idle < NODES:
            sys.exit("There is nothing to harvest: choose another stretch with --first.")
        live = run_live(cluster, jobs, mix)
    finally:
        cluster.stop()

    def harvest(natives, work):
        return 100 * (node_seconds(work, closes) - (alone - node_seconds(natives, closes))) / idle

    def as_on_slurm(snapshot):
        return plan(snapshot._replace(machine=replace(snapshot.machine, grain=60, resolution=PASS, latency=PASS)))

    runs = [replay(jobs, NODES, settings, mix, seed, delays=DELAYS, planner=as_on_slurm) for seed in range(SEEDS)]
    simulated = [harvest(run.natives, run.work) for run in runs]
    difference = harvest(*live) - mean(simulated)
    print(f"live        {harvest(*live):5.1f}%")
    print(f"simulated   {mean(simulated):5.1f}%  ({min(simulated):.1f} to {max(simulated):.1f} over {SEEDS} seeds)")
    print(f"difference  {difference:+5.1f} points")
    return abs(difference) <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", help="in SWF, or sacct's output")
    parser.add_argument("--nodes", type=int, help="of the log's machine, if its header does not say")
    parser.add_argument("--cores-per-node", type=int)
    parser.add_argument("--first", type=int, default=200, help="how many jobs to pass over (default 200)")
    parser.add_argument("--hours", type=float, default=12, help="of the log (default 12)")
    parser.add_argument("--minutes", type=float, default=10, help="that they take here (default 10)")
    parser.add_argument("--payload", type=float, default=12, help="seconds that a payload takes here (default 12)")
    options = parser.parse_args()
    if reason := why_not():
        parser.error(reason)
    if min(options.hours, options.minutes, options.payload) <= 0:
        parser.error("--hours, --minutes and --payload must be above 0")
    try:
        log = read_log(options.log, options.nodes, options.cores_per_node)
    except InputError as error:
        parser.error(str(error))
    if len(jobs := scaled(log, options.first, options.hours, options.minutes * 60)) < 2:
        parser.error("the stretch has too few jobs: change --first, or raise --hours")
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="gapfit-", dir="/tmp") as folder:
        return int(not compare(jobs, Mix([options.payload], SPREAD), Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
