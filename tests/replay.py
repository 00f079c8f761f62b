"""Real schedulers' recorded output, and stand-in commands that play it back."""

import re
import shlex
from typing import NamedTuple

from helpers import ROOT, until


class Reply(NamedTuple):
    stdout: str = ""
    stderr: str = ""
    status: int = 0

    @property
    def script(self):
        """Bash code that gives this reply, and ends."""
        return f"printf %s {shlex.quote(self.stdout)}; printf %s {shlex.quote(self.stderr)} >&2; exit {self.status}"


def recorded(name):
    """A file of tests/recorded, like `openpbs/err-down-qstat`."""
    text = (ROOT / f"tests/recorded/{name}.txt").read_text()
    status, stdout, stderr = re.search(r"^# exit: (\d+)\n--- stdout\n(.*)--- stderr\n(.*)", text, re.M | re.S).groups()
    return Reply(stdout, stderr, int(status))


class Replay:
    """Stand-ins for a scheduler's commands, first on a user's PATH. A call that has no reply fails."""

    def __init__(self, user):
        self._user = user
        self._rules = {}
        user.env["PATH"] = f"{user.folder}/bin:{user.env['PATH']}"

    def on(self, command, reply):
        """From now on, give this Reply, or run this bash code. `command` is a program, and text in its arguments.

        The longest text that matches counts: `qstat -B` comes before `qstat`.
        """
        program, _, words = command.partition(" ")
        rules = self._rules.setdefault(program, {})
        rules[words] = getattr(reply, "script", reply)
        cases = (f"*{shlex.quote(text)}*) {rules[text]}\n;;" for text in sorted(rules, key=len, reverse=True))
        note = f'echo "{program} $*" >>{shlex.quote(str(self._user.folder))}/calls'
        lines = ["#!/bin/bash", note, 'case "$*" in', *cases, '*) echo "no reply to $*" >&2; exit 99;;', "esac"]
        new = self._user.folder / self._user.commands(lines, "bin/new")
        new.chmod(0o755)
        new.replace(new.with_name(program))  # at once, since the launcher may be running the old one

    def calls(self, start):
        """The command lines so far that begin like this."""
        return [line for line in self._user.lines("calls") if line.startswith(start)]

    def await_calls(self, start, more):
        wanted = len(self.calls(start)) + more
        until(lambda: len(self.calls(start)) >= wanted)
