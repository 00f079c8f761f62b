"""The guardian: a small process beside each worker, which runs the process manager.

It is started before MPI is, so payloads inherit nothing of MPI's. It has a session of its own, so it outlives a
worker that is killed, and then kills everything that it started, once checkpoint payloads have had a moment to save.

    python -m gapfit.pilot.guardian PILOT_FOLDER      (standard input is a socket to the worker)
"""

import gc
import math
import os
import select
import signal
import sys
import time

import msgspec

from gapfit.pilot.channel import Channel
from gapfit.pilot.manager import ProcessManager
from gapfit.pilot.records import ORDERS
from gapfit.pilot.trees import kill_all_below

REPORT_INTERVAL = 0.1  # while it has work queued; a guardian with an empty slot reports at once


def _catch_signals() -> int:
    """Returns a descriptor from which their numbers can be read."""
    wakeup, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return wakeup


def _wind_up(manager: ProcessManager, wakeup: int) -> None:
    manager.abandon()
    while (due := manager.step()) < math.inf and not manager.done:
        boards = {board.descriptor: board for board in (manager.node.controls, manager.node.outputs)}
        for descriptor in select.select([wakeup, *boards], [], [], max(due - time.monotonic(), 0))[0]:
            boards[descriptor].serve() if descriptor in boards else os.read(wakeup, 4096)
        manager.report()  # to nobody


def _serve(manager: ProcessManager, channel: Channel, wakeup: int) -> bool:
    """Whether it ended as it was told to."""
    due = next_report = 0.0
    node = manager.node
    boards = node.controls, node.outputs
    everything = [wakeup, channel.descriptor, *(board.descriptor for board in boards)]
    while not channel.closed:
        timeout = min(max(due - time.monotonic(), 0), 3600)
        blocked = [channel.descriptor] if channel.unsent else []
        readable, writable, _ = select.select(everything if node.credit > 0 else everything[:-1], blocked, [], timeout)
        if wakeup in readable and os.read(wakeup, 4096).strip(bytes([signal.SIGCHLD])):
            return False
        if writable:
            channel.flush()
        if channel.descriptor in readable:
            for message in channel.receive():
                for order in ORDERS.decode(message):
                    manager.obey(order)
        for board in boards:
            if board.descriptor in readable:
                board.serve()
        due = manager.step()
        if manager.done:
            os.set_blocking(channel.descriptor, True)
            channel.send(msgspec.msgpack.encode(manager.report()))
            return True
        if manager.has_news:
            if manager.urgent or time.monotonic() >= next_report:
                channel.send(msgspec.msgpack.encode(manager.report()))
                next_report = time.monotonic() + REPORT_INTERVAL
            else:
                due = min(due, next_report)
    return False


def main() -> None:
    channel = Channel(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # which payloads inherit
    gc.freeze()
    try:
        manager, wakeup = ProcessManager(sys.argv[1]), _catch_signals()
        if not (orderly := _serve(manager, channel, wakeup)):
            _wind_up(manager, wakeup)
    finally:
        kill_all_below()
    os._exit(0 if orderly else 1)


if __name__ == "__main__":
    main()
