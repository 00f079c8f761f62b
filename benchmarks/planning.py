"""Time one plan for 10,000 nodes, 20,000 waiting jobs and 1,000,000 payloads, and one simulation of 4,000 jobs.

python benchmarks/planning.py
"""

import random
import statistics
import tempfile
import time

from gapfit.launcher import snapshot
from gapfit.launcher.planner.model import Held, Machine, Phase, Queue, Snapshot, Step, View, Waiting, Work, Zone
from gapfit.launcher.planner.plan import plan
from gapfit.launcher.session import Session
from gapfit.launcher.settings import Settings
from gapfit.launcher.simulator.engine import replay
from gapfit.launcher.simulator.model import LoggedJob
from gapfit.payload.model import Payload
from gapfit.workspace.lease import Role
from gapfit.workspace.submit import submission

NODES, WAITING, PAYLOADS = 10_000, 20_000, 1_000_000
draw = random.Random(1)


def timed(name, call, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = call()
        times.append(time.process_time() - start)
    print(f"{name:52}{statistics.median(times) * 1000:8.1f} ms")
    return result


def job_size():
    return 2 ** draw.randrange(12)


def crowded(demand, depth):
    """Half the machine in 2,500 jobs of others, 3,000 nodes in 15 pilots, and the rest just freed."""
    now = time.time()
    work = [Work(1, now - draw.uniform(0, 5000), 6000) for _ in range(200)]
    pilots = [Held(n, Phase.RUNNING, 200, 64, 30_000, 200, 0, now - 5000, now + 30_000, work) for n in range(15)]
    ends = sorted((now + draw.uniform(1, 86_400), 2) for _ in range(2500))
    waiting = [Waiting(str(n), job_size() * 4, draw.uniform(600, 86_400), str(n)) for n in range(WAITING)]
    queue = Queue([Zone(2000, ends, {pilot.id: pilot.nodes for pilot in pilots})], waiting, depth)
    return Snapshot(now, Settings(), Machine([Step(NODES, 64)]), View([Step(2000, 64)], queue), demand, pilots)


def main():
    with tempfile.TemporaryDirectory() as folder, Session(folder) as session:
        session.create()
        session.keep(Role.RUN)
        payloads = (Payload(f"echo {n}", cores=2 ** (n % 4), time=draw.uniform(1, 36_000)) for n in range(PAYLOADS))
        session.call(submission(payloads, "-", "many"))
        demand = timed(
            "the demand of 1,000,000 payloads, all different", lambda: snapshot.demand(session.owner.store, None)
        )
    for depth in (1, 50):
        state = crowded(demand, depth)
        actions = timed(f"a plan, with nodes kept for {depth} waiting job(s)", lambda state=state: plan(state)).actions
        assert actions
    jobs, now = [], 0.0
    for number in range(4000):
        now, request = now + draw.expovariate(1 / 400), draw.uniform(600, 43_200)
        jobs.append(LoggedJob(now, str(number), job_size(), draw.uniform(1, request), request))
    timed("a simulation of 4,000 jobs, with mixed payloads", lambda: replay(jobs, NODES, Settings(), "mixed", 0), 1)


main()
