"""Other programs, run with a time limit and with no credential but the one that they are given."""

import contextlib
import io
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

from gapfit.payload.environment import outside_job
from gapfit.payload.units import format_duration
from gapfit.stagers import PassingError, StagingError
from gapfit.stagers.secrets import scrubbed


class ExitError(StagingError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Program:
    """A context, at whose end the program and its children are gone. `limit` is the longest that it may be silent."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], limit: float, *, name: str = "", cwd: str | None = None
    ) -> None:
        self._name = name or argv[0]
        self._limit = limit
        self.secrets = [env.get("BEARER_TOKEN")]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                cwd=cwd,
                env=outside_job() | {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise StagingError(f"cannot run {self._name}: {error.strerror}. Install it, and put it on PATH") from None
        assert isinstance(self._process.stdin, io.FileIO)
        assert isinstance(self._process.stdout, io.FileIO)
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for file in (self._errors, self._input, self._output):
            file.close()
        self._process.wait()

    def _too_slow(self) -> PassingError:
        return PassingError(f"{self._name} did not answer in {format_duration(self._limit)}")

    def _await(self, file: io.FileIO, event: int, seconds: float) -> None:
        poll = select.poll()
        poll.register(file, event)
        if seconds <= 0 or not poll.poll(seconds * 1000):
            raise self._too_slow()

    def send(self, data: bytes) -> bool:
        """Returns whether it still listens."""
        left = memoryview(data)
        try:
            while left:
                self._await(self._input, select.POLLOUT, self._limit)
                left = left[self._input.write(left) or 0 :]
        except BrokenPipeError:
            return False
        return True

    def end_input(self) -> None:
        self._input.close()

    def line(self) -> bytes:
        self._await(self._output, select.POLLIN, self._limit)
        return self._output.readline()

    def chunks(self, *, in_all: bool = False) -> Iterator[bytes]:
        """The rest of its output. With `in_all`, the limit is on all of it. Raises ExitError if it then fails."""
        self.end_input()
        deadline = time.monotonic() + self._limit
        while True:
            self._await(self._output, select.POLLIN, deadline - time.monotonic() if in_all else self._limit)
            if not (chunk := self._output.read(1 << 16)):
                break
            yield chunk
        try:
            status = self._process.wait(self._limit)
        except subprocess.TimeoutExpired:
            raise self._too_slow() from None
        if status:
            self._errors.seek(0)
            said = scrubbed(self._errors.read(1 << 20).decode(errors="replace"), *self.secrets)
            raise ExitError(f"{self._name} exited {status}{f': {said}' * bool(said)}", status)

    def run(self, secret: str = "") -> str:
        """Its output, once it has ended well. `secret` is its input."""
        with self:
            self.secrets.append(secret.strip())
            self.send(secret.encode())
            return os.fsdecode(b"".join(self.chunks(in_all=True)))
