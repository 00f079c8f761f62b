"""What else a grid site has, through gfal's programs."""

import contextlib
import errno
import os
import re
import shutil
import signal
from collections.abc import Iterator
from urllib.parse import quote

import tenacity

from gapfit.payload import files
from gapfit.payload.errors import InputError
from gapfit.stagers import CredentialError, MissingError, PassingError, StagingError
from gapfit.stagers.base import TIMEOUT, Entry, Reading, Stager, Upload
from gapfit.stagers.credentials import Credential
from gapfit.stagers.programs import ExitError, Program

_LIMIT = 10 * TIMEOUT  # SRM queues its requests, and a server may read a whole file to sum it
_SLOWEST = 250_000  # bytes a second. An upload shows no progress, so it is given the time that this would take
_REFUSED = (errno.EACCES, errno.EPERM, errno.EBADE)
_VAGUE = (errno.EIO, errno.ECOMM)  # for any answer that gfal does not know
_PASSING = (
    *(errno.EAGAIN, errno.EBUSY, errno.EPIPE, errno.ETIMEDOUT, errno.ECANCELED),
    *(errno.ECONNREFUSED, errno.ECONNRESET, errno.ECONNABORTED, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH),
    *(-signal.SIGABRT, -signal.SIGSEGV),  # its GridFTP client crashes now and then
)
# Local files are descriptors, since gfal would read their names as URLs. Its own chatter must not mix with the data.
_TO_PIPE = ("sh", "-c", 'exec "$@" 3>&1 >/dev/null', "sh")
_FROM_FILE = ("sh", "-c", 'exec 3<"$1"; shift; exec "$@"', "sh")
_LOCAL = "file:///dev/fd/3"
# At once, since a large folder takes so many calls that one of them would crash in each try at it.
_despite_crashes = tenacity.retry(
    retry=tenacity.retry_if_exception_message(match=r"gfal-\w+ exited -"),
    stop=tenacity.stop_after_attempt(4),
    reraise=True,
)


def _address(url: str) -> str:
    """GridFTP decodes its paths, and ours are plain text."""
    url = url.removeprefix(files.GFAL)
    found = re.fullmatch(r"(gsiftp://[^/]*)(.*)", url, re.DOTALL)
    return found[1] + quote(os.fsencode(found[2])) if found else url


class Gfal(Stager):
    def _credential(self, url: str) -> tuple[Credential, str]:
        """With what to tell the user if the server refuses."""
        credential, note = self.credentials.for_url(url), ""
        # Only GridFTP cannot send a client on to another host.
        if not (self.credentials.settings.gfal_redirects or _address(url).startswith("gsiftp://")):
            if credential.proxy or credential.token:
                note = " (gfal would take your credential to any host that it is sent on to: see `gfal_redirects`)"
            credential = Credential(trust=credential.trust)
        elif not (credential.proxy or credential.token):
            note = " (nothing is set for this host under [credentials])"
        return credential, note

    @contextlib.contextmanager
    def _program(
        self, tool: str, url: str, *arguments: str, before: tuple[str, ...] = (), limit: float = _LIMIT
    ) -> Iterator[Program]:
        if not (path := shutil.which(tool)):
            cure = "install gfal2-util-scripts and gfal2's plug-ins, or conda-forge's gfal2-util"
            raise StagingError(f"that needs the program {tool}: {cure}")
        credential, note = self._credential(url)
        # By default it asks an information service at CERN about each host.
        argv = [*before, tool, "-D", "BDII:ENABLED=false", "--timeout", "0", *arguments]
        env = credential.variables() | {"LC_ALL": "C", "PYTHONIOENCODING": "utf-8:surrogateescape"}
        # It runs on the first Python in PATH, which must be the one beside it and not ours.
        env |= {"PATH": f"{os.path.dirname(path)}:{os.environ.get('PATH', os.defpath)}", "XRD_CONNECTIONRETRY": "1"}
        with Program(argv, env, limit, name=tool) as program, _translated(note):
            yield program

    def _run(self, tool: str, url: str, *, options: tuple[str, ...] = (), after: tuple[str, ...] = ()) -> str:
        with self._program(tool, url, *options, "--", _address(url), *after) as program:
            return program.run()

    def _checksum(self, url: str) -> str | None:
        """Not every server has one, but a passing fault must not leave a file unchecked."""
        with self._program("gfal-sum", url, "--", _address(url), "adler32") as program:
            try:
                return files.checksum(f"adler32:{program.run().strip().rpartition(' ')[2]}")
            except InputError:
                return None
            except ExitError as error:
                if error.status in _PASSING:
                    raise
                return None

    @_despite_crashes
    def stat(self, url: str) -> Entry:
        said = self._run("gfal-stat", url)
        if not (found := re.search(r"^ *Size: (\d+)\t(.*)$(?s:.*)^Modify: (.*)$", said, re.MULTILINE)):
            raise StagingError("gfal-stat gave no size")
        folder = found[2] == "directory"
        checksum = None if folder else self._checksum(url)
        return Entry(int(found[1]), f"{found[1]} {found[3]} {checksum}", checksum, folder)

    @contextlib.contextmanager
    def read(self, url: str, offset: int) -> Iterator[Reading]:
        if (entry := self.stat(url)).folder:
            raise StagingError("it is a folder: end its url with /")
        arguments = ("--just-copy", "--transfer-timeout", str(_time_for(entry.size or 0)), "--", _address(url), _LOCAL)
        with self._program("gfal-copy", url, *arguments, before=_TO_PIPE) as program:
            yield Reading(entry, 0, _chunks(program, self._credential(url)[1]))

    def write(self, url: str, upload: Upload) -> None:
        limit = _time_for(upload.size)
        arguments = ("--force", "--parent", "--transfer-timeout", str(limit), "--", _LOCAL, _address(url))
        with self._program("gfal-copy", url, *arguments, before=(*_FROM_FILE, upload.path), limit=limit) as program:
            program.run()

    @_despite_crashes
    def list(self, url: str) -> dict[str, bool]:
        lines = self._run("gfal-ls", url, options=("--all", "--long", "--time-style=long-iso", "--color=never"))
        found = re.findall(r"^(.).*? \d{4}-\d\d-\d\d \d\d:\d\d (.*)\t$", lines, re.MULTILINE)
        if len(found) != lines.count("\n"):
            raise StagingError("cannot read what gfal-ls says of it")
        return {name: kind == "d" for kind, name in found if name not in (".", "..")}

    def rename(self, url: str, to: str) -> None:
        try:
            self._run("gfal-rename", url, after=(_address(to),))
        except ExitError as error:
            if error.status != errno.EEXIST:  # as SRM answers
                raise
            self.remove(to)
            self._run("gfal-rename", url, after=(_address(to),))

    def remove(self, url: str) -> None:
        self._run("gfal-rm", url)


def _time_for(size: int) -> int:
    return int(_LIMIT + size / _SLOWEST)


@contextlib.contextmanager
def _translated(note: str) -> Iterator[None]:
    """Its exit status is an errno."""
    try:
        yield
    except ExitError as error:
        # That is the stand-in for a proxy, and no fault.
        error.args = (re.sub(r"(?<=: ).*credential failed /dev/null.*no start line ", "", str(error)),)
        if error.status == errno.ENOENT:
            raise MissingError(str(error)) from None
        if error.status in _REFUSED or (note and re.search("(?i)credential|auth|proxy", str(error))):
            raise CredentialError(f"{error}{note}") from None
        if error.status in _PASSING + _VAGUE:
            raise PassingError(str(error)) from None
        raise


def _chunks(program: Program, note: str) -> Iterator[bytes]:
    with _translated(note):
        yield from program.chunks()


STAGER = Gfal
