"""Count the primes below a limit with a segmented sieve. On a signal, save the count so far and leave."""

import argparse
import json
import math
import os
import signal
import sys
from pathlib import Path

SEGMENT = 1 << 20
STATE = Path("state.json")  # in the sandbox, which the next attempt starts in too


def sieve(start: int, end: int, primes: list[int]) -> bytearray:
    """A flag for each number from `start` up to `end`, cleared for the multiples of these primes."""
    flags = bytearray([1]) * (end - start)
    for prime in primes:
        first = max(prime * prime, start + -start % prime)
        flags[first - start :: prime] = bytes(len(range(first, end, prime)))
    return flags


def save(start: int, count: int) -> None:
    """Write beside the last state and rename, so that a kill halfway leaves that one whole."""
    draft = STATE.with_suffix(".draft")
    with draft.open("w") as file:
        json.dump([start, count], file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(STATE)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("limit", type=int)
limit = parser.parse_args().limit

# The handler only takes note: the loop saves between two segments, where its state is whole.
# SIGTERM is what a scheduler sends when it preempts or cancels a job.
signals = []
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda number, _: signals.append(number))

start, count = json.loads(STATE.read_text()) if STATE.exists() else (2, 0)
print(f"starting at {start}", flush=True)
small = [n for n in range(2, math.isqrt(limit) + 1) if all(n % d for d in range(2, math.isqrt(n) + 1))]
while start < limit:
    end = min(start + SEGMENT, limit)
    start, count = end, count + sieve(start, end, small).count(1)
    if signals:
        save(start, count)
        print(f"saved at {start}")
        sys.exit()
Path("count.txt").write_text(f"{count}\n")
