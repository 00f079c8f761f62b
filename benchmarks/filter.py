"""What one call of the submit filter costs, against its limit: three times `python -c pass`, plus 100 ms.

Run it with the Python of the environment that has gapfit. It exits 1 if a median is over the limit.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RULES = """
require = ["walltime", "account"]
output_format = "Job %s is queued."
limits = [{ max_nodes = 125, max_walltime = "2h" }, { max_nodes = 312, max_walltime = "6h" }]
defaults = { account = "abc123", queue = "batch" }
queue.debug = { max_walltime = "30m", max_nodes = 2 }
""" + "".join(f"user.user{number}.max_nodes = 64\n" for number in range(20))
SCRIPT = "#!/bin/bash\n#PBS -N test\n#PBS -l nodes=2:ppn=16,walltime=20:00\n" + "echo some work\n" * 200
PACKED = SCRIPT.replace("#", r"\23").replace(" ", r"\20").replace("\n", r"\0a")
XML = rf"<job><Executable>job.sh</Executable><SubmitString>\START{PACKED}</SubmitString></job>"


def milliseconds(argv, job):
    start = time.perf_counter()
    subprocess.run(argv, input=job.encode(), stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50, help="of each command")
    calls = parser.parse_args().calls
    gapfit = Path(sys.executable).with_name("gapfit")
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as rules:
        print(RULES, file=rules, flush=True)
        cases = {
            "python -c pass": ([sys.executable, "-c", "pass"], ""),
            "filter torque": ([gapfit, "filter", "torque", "--rules", rules.name, "--", "-q", "debug"], SCRIPT),
            "filter moab": ([gapfit, "filter", "moab", "--rules", rules.name], XML),
        }
        # In turns, so that a change in load falls on all alike. The first round only warms the caches.
        rounds = [[milliseconds(*case) for case in cases.values()] for _ in range(calls + 1)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    limit = 3 * medians[0] + 100
    print(f"median of {calls} calls; the limit is {limit:.0f} ms")
    for name, median in zip(cases, medians, strict=True):
        print(f"{name:15} {median:6.1f} ms  {median / medians[0]:4.1f} x python  {median / limit:4.0%} of the limit")
    return max(medians) > limit


if __name__ == "__main__":
    sys.exit(main())
