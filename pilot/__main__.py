"""A pilot's entry point, run by every rank.

    python -m gapfit.pilot FOLDER CORES END [tied|direct|memory=BYTES]

CORES has a count for each rank, like `4(x2),1`. END is when the allocation ends, in seconds since the epoch, or `-`.
"""

import os
import socket
import subprocess
import sys


def main() -> None:
    folder, cores, end, *flags = sys.argv[1:]
    cpus = sorted(os.sched_getaffinity(0))
    ours, theirs = socket.socketpair()
    # First, so that it inherits nothing of MPI's, and loads while MPI does.
    command = [sys.executable, "-P", "-Xutf8", "-m", "gapfit.pilot.guardian", folder]
    guardian = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True)
    theirs.close()

    from gapfit.payload.errors import GapfitError
    from gapfit.pilot.channel import Channel
    from gapfit.pilot.grant import Grant, parse_cores
    from gapfit.pilot.libc import adopt_orphans
    from gapfit.pilot.trees import kill_all_below

    status = 1
    try:
        adopt_orphans()  # the payloads of a guardian that is killed
        from gapfit.pilot.worker import work

        until = None if end == "-" else float(end)
        memory = next((int(flag.removeprefix("memory=")) for flag in flags if flag.startswith("memory=")), sys.maxsize)
        grant = Grant(parse_cores(cores), until, "tied" in flags, "direct" in flags, memory)
        work(folder, grant, cpus, Channel(ours.fileno()), guardian.wait)
        status = 0
    except (GapfitError, OSError) as error:
        print(f"gapfit: {error}", file=sys.stderr, flush=True)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        kill_all_below()
        # At a normal exit mpi4py would wait for the other ranks. Leaving without it makes MPI end them.
        os._exit(status)


main()
