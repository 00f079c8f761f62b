"""A process group from start to end: on a running `pm serve`, and under MPICH's mpiexec.

Run it with the Python of the environment that has gapfit. It exits 1 if the service's median is the slower one.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.sax.saxutils import quoteattr

from peerbench import isolate

from gapfit.launcher.pilots.launch import bundled_mpiexec
from gapfit.launcher.pm.sockets import exchange

GAPFIT = Path(sys.executable).with_name("gapfit")


def on_service(send, count, program, output):
    spec = f"<process-spec exec={quoteattr(program)}/>"
    reply = send(f'<create-process-group totalprocs="{count}" output="{output}">{spec}</create-process-group>')
    pgid = re.fullmatch(r'<process-group (pgid="\d+")/>\n', reply)
    assert pgid, reply
    pattern = f'<process-group {pgid[1]}><process exit-code="*"/></process-group>'
    reply = send(f"<wait-process-group>{pattern}</wait-process-group>")
    assert reply.count('<process exit-code="0"/>') == count, reply


def under_mpiexec(count, program):
    argv = [bundled_mpiexec(), "-launcher", "fork", "-hosts", "localhost", "-n", str(count), program]
    subprocess.run(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, check=True)


def bare(count, program):
    env, quiet = dict(os.environb), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    for pid in [os.posix_spawnp(program, [program], env, file_actions=quiet) for _ in range(count)]:
        assert os.waitpid(pid, 0)[1] == 0


def milliseconds(case):
    time.sleep(0.02)  # so that one's tidying up does not fall on the next
    start = time.perf_counter()
    case()
    return 1000 * (time.perf_counter() - start)


def measure(path, count, program, rounds):
    def directly(request):
        return exchange(path, request.encode()).decode()

    def by_command(request):
        return subprocess.check_output([GAPFIT, "pm", "send", "-", "--socket", path], input=request, text=True)

    cases = {
        "mpiexec": lambda: under_mpiexec(count, program),
        "pm serve, output discarded": lambda: on_service(directly, count, program, "discard"),
        "pm serve, output labelled": lambda: on_service(directly, count, program, "labelled"),
        "through `pm send`, twice": lambda: on_service(by_command, count, program, "discard"),
        "floor: posix_spawn and wait": lambda: bare(count, program),
    }
    # In turns, so that a change in load falls on all alike. The first round only warms the caches.
    times = [[milliseconds(case) for case in cases.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(cases, zip(*times, strict=True), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=32)
    parser.add_argument("--program", default="hostname")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--no-isolate", action="store_true", help="stay on the host's network")
    args = parser.parse_args()
    if not args.no_isolate:
        isolate()  # mpiexec listens on every address
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/pm.sock"
        with subprocess.Popen([GAPFIT, "pm", "serve", "--socket", path], cwd=folder, stderr=subprocess.PIPE) as service:
            try:
                greeting = service.stderr.readline()
                assert greeting.startswith(b"Serving"), greeting
                times = measure(path, args.processes, args.program, args.rounds)
            finally:
                service.terminate()
    medians = [statistics.median(each) for each in times.values()]
    print(f"{args.processes} x {args.program}: median of {args.rounds} rounds, and range")
    for (name, each), median in zip(times.items(), medians, strict=True):
        print(f"{name:28} {median:6.1f} ms ({min(each):.1f}-{max(each):.1f})  {median / medians[0]:.2f} x mpiexec")
    return max(medians[1:3]) > medians[0]


if __name__ == "__main__":
    sys.exit(main())
