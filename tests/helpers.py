"""Driving the real program."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


def until(condition, seconds=60):
    """Wait for a condition and return its value. The limit only ends a test that has already failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def gate(name="go"):
    """Shell code that waits for a file, so that a test decides when a payload ends."""
    return f'until [ -e "$GAPFIT_SUBMIT_DIR/{name}" ]; do sleep 0.1; done'


def held(count):
    return (f"echo {n} >> ran; {gate()}" for n in range(count))


def assert_each_ran_once(user, count):
    assert sorted(map(int, user.lines("ran"))) == list(range(count))
    assert user.counts() == {"finished": count}


class User:
    """Someone at a shell, in a folder of their own."""

    def __init__(self, folder, prefix=(), programs=Path(sys.executable).parent):
        self.folder = folder
        self.prefix = list(prefix)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "GAPFIT"))}
        self.env.pop("OMP_NUM_THREADS", None)
        # An empty configuration keeps Slurm's clients, if they are installed, from looking for a cluster.
        self.env |= {"PATH": f"{programs}:/usr/bin:/bin", "SLURM_CONF": os.devnull, "HOME": str(folder)}
        self.env["TEST_FOLDER"] = str(folder)  # marks every process that this user starts
        self._children = []

    def shell(self, *argv, code=0, stdin=None):
        command = [*self.prefix, *map(str, argv)]
        done = subprocess.run(command, cwd=self.folder, env=self.env, input=stdin, capture_output=True, text=True)
        assert code is None or done.returncode == code, f"{argv} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def __call__(self, *arguments, **options):
        return self.shell("gapfit", *arguments, **options)

    def patched(self, code, *arguments):
        """gapfit in the background, after Python code that shortens its waits."""
        main = f"{code}; import runpy; runpy.run_module('gapfit', run_name='__main__')"
        return self.background(*arguments, program=["python", "-c", main])

    def background(self, *arguments, program=("gapfit",)):
        with open(self.folder / f"background{len(self._children)}.log", "w") as log:
            command = [*self.prefix, *program, *map(str, arguments)]
            child = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)
        child.output = Path(log.name).read_text
        self._children.append(child)
        return child

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def counts(self):
        return {state: count for state, count in self.json("status")["payloads"].items() if count}

    def await_count(self, state, count):
        until(lambda: self.counts().get(state, 0) >= count)

    def by_name(self):
        return {row["name"]: row for row in self.json("list")}

    def stdout(self, row):
        return Path(row["sandbox"], "stdout").read_text()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def commands(self, commands, name="work.txt"):
        return self.write(name, "".join(f"{command}\n" for command in commands))

    def payloads(self, *payloads, name="work.jsonl"):
        return self.commands(map(json.dumps, payloads), name)

    def settings(self, **values):
        self.commands(["[batch]", *(f"{name} = {json.dumps(value)}" for name, value in values.items())], "gapfit.toml")

    def launcher_pid(self):
        return self.json("status")["launcher"]["pid"]

    def processes(self, word=""):
        """The live processes that this user started, and that have `word` among their arguments."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()  # a source's payload does not inherit the mark
                ours = env.get("TEST_FOLDER") == str(self.folder) or env.get("HOME") == str(self.folder)
                if ours and (not word or word in process.cmdline()):
                    found.append(process)
        return found

    def workers(self):
        return [process for process in self.processes("gapfit.pilot") if "python" in process.name()]

    def clean_up(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        for child in self._children:
            child.wait()
