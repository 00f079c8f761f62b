"""The filter for Torque's qsub: a script and the arguments in, a script out."""

import os
import re
from collections.abc import Callable, Sequence

from gapfit.launcher.rules import qsub
from gapfit.launcher.rules.judge import admit
from gapfit.launcher.rules.model import Refusal, Rules
from gapfit.payload.units import plural


def apply(rules: Rules, script: bytes, arguments: Sequence[str], warn: Callable[[str], None]) -> bytes:
    if os.environb.get(b"PBS_DPREFIX", qsub.PREFIX) != qsub.PREFIX:
        raise Refusal("$PBS_DPREFIX would hide the job's directives from the site's checks: please unset it")
    job, given = qsub.Job(), qsub.Job()
    job.read_script(script)
    given.read(arguments)
    for name, value in job.repeated.items():
        warn(f"the script gives {name!r} more than once, and the last wins: {value!r}")
    if "nodes" in job.options and "nodes" in given.options:
        raise Refusal("nodes are given both in the script and on the command line: please remove one")
    job.override(given)
    try:
        added = admit(rules, job, "msub" if job.from_msub else "qsub")
    except Refusal:
        if count := qsub.unread(script):  # or it seems to ask for what the script already has
            cause = "after a command or a byte-order mark, or in a file with old Mac line ends"
            warn(f"qsub ignores {plural(count, '#PBS line')} here: none counts {cause}")
        raise
    if not added:
        return script
    first = re.match(rb"(#!|:)[^\n]*\n?", script)  # names the shell, so it must stay first
    head = first[0] if first else b""
    newline = b"\r\n" if re.match(rb"[^\n]*\r\n", script) else b"\n"
    lines = b"".join(line + newline for line in qsub.directives(added))
    return head + (newline if head and not head.endswith(b"\n") else b"") + lines + script[len(head) :]
