"""root:// and roots://.

The library has one set of credentials to a process, and shows it to any server that it is sent on to. So each call is
a process with the credentials of one host, and redirects are followed here.
"""

import contextlib
import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from gapfit.payload import files
from gapfit.payload.errors import InputError
from gapfit.stagers import CredentialError, MissingError, PassingError, StagingError
from gapfit.stagers.base import TIMEOUT, Entry, Reading, Stager, Upload
from gapfit.stagers.credentials import Credential
from gapfit.stagers.programs import ExitError, Program
from gapfit.stagers.secrets import scrubbed

if importlib.util.find_spec("XRootD") is None:
    raise ModuleNotFoundError(name="XRootD")

_HOPS = 16
_SLOWEST_CALL = 600  # seconds. A server may read a whole file to sum it
_URL = re.compile(r"x?(roots?)://([^/?]+)/?([^?]*)\??(.*)", re.DOTALL)
# The client's codes, then the server's.
_REDIRECT, _TLS, _REFUSED = 401, 110, (203, 204)
_NOT_AUTHORIZED, _NOT_FOUND = (3010, 3030), 3011
_PASSING = (3005, 3007, 3008, 3012, 3014, 3020, 3024, 3034, 3035)  # faults of disk, memory or server; overload; time


def _error(answer: dict[str, Any], server: str, credential: Credential) -> StagingError:
    code, errno = answer["code"], answer["errno"]
    said = re.sub(r"^\[\w+] (Server responded with an error: )?", "", scrubbed(answer["error"], credential.token))
    if code == _TLS and not credential.proxy and os.path.exists(usual := _usual_proxy()):
        return CredentialError(
            f"XRootD would show {usual} to {server}: move it, or add the host to the proxy's `hosts`"
        )
    if code in _REFUSED or errno in _NOT_AUTHORIZED:
        known = credential.proxy or credential.token
        return CredentialError(said if known else f"{said} (nothing is set for {server} under [credentials])")
    if errno == _NOT_FOUND:
        return MissingError(said)
    return (PassingError if 100 <= code < 300 or errno in _PASSING else StagingError)(said)


def _usual_proxy() -> str:
    return f"/tmp/x509up_u{os.getuid()}"


def _environment(credential: Credential) -> dict[str, str]:
    env = credential.variables()
    if not (credential.proxy or os.path.exists(_usual_proxy())):
        del env["X509_USER_PROXY"]  # TLS does not start with a stand-in
    protocols = ["ztn"] * bool(credential.token) + ["gsi"] * bool(credential.proxy)
    return env | {
        "XrdSecPROTOCOL": ",".join([*protocols, "unix"]),
        "XrdSecGSIDELEGPROXY": "0",
        "XrdSecGSICREATEPROXY": "0",
        "XRD_CONNECTIONRETRY": "1",
        "XRD_CONNECTIONWINDOW": "20",
        "XRD_METALINKPROCESSING": "0",
        "XRD_REQUESTTIMEOUT": str(_SLOWEST_CALL),
        "XRD_STREAMTIMEOUT": f"{TIMEOUT:.0f}",
    }


def _parts(url: str) -> tuple[str, str, str, str]:
    """Scheme, host, path and query. The library's own options could name another credential, and are left out."""
    if not (found := _URL.fullmatch(url)):
        raise StagingError(f"{files.masked(url)} is no XRootD address")
    query = "&".join(part for part in found[4].split("&") if part and not part.startswith(("xrd.", "xrdcl.")))
    return found[1], found[2], found[3], query


def _path(path: str, query: str) -> str:
    return f"/{path.removeprefix('/')}{'?' * bool(query)}{query}"


def _entry(answer: dict[str, Any]) -> Entry:
    checksum = None
    with contextlib.suppress(InputError):  # none, or of a kind that we cannot compute
        checksum = files.checksum(answer["checksum"])
    unsettled = not checksum and answer["modified"] > time.time() - 2  # it counts whole seconds
    version = f"{answer['size']} {answer['modified']} {checksum}"
    return Entry(answer["size"], version, checksum, answer["folder"], unsettled=unsettled)


def _chunks(program: Program) -> Iterator[bytes]:
    try:
        yield from program.chunks()
    except ExitError as error:
        raise PassingError(str(error)) from None


def _answer(program: Program) -> dict[str, Any]:
    if not (line := program.line()):
        list(_chunks(program))
        raise PassingError("the XRootD client ended without an answer")
    return dict(json.loads(line))


class XRootD(Stager):
    @contextlib.contextmanager
    def _call(self, verb: str, url: str, argument: object = None) -> Iterator[tuple[Program, dict[str, Any]]]:
        scheme, host, path, query = _parts(url)
        for _ in range(_HOPS):
            credential = self.credentials.for_url(f"{scheme}://{host}")
            server = f"{'roots' if credential.token else scheme}://{host}"
            request = {"verb": verb, "server": server, "path": _path(path, query), "argument": argument}
            argv = [sys.executable, "-P", "-m", "gapfit.stagers.xrootd_call"]
            with Program(argv, _environment(credential), _SLOWEST_CALL + 10, name="the XRootD client") as program:
                program.send(json.dumps(request).encode() + b"\n")
                if "error" not in (answer := _answer(program)):
                    yield program, answer
                    return
            if answer["code"] != _REDIRECT:
                raise _error(answer, host, credential)
            to, host, moved, query = _parts(answer["error"].partition("redirect: ")[2].strip())
            scheme, path = "roots" if scheme == "roots" else to, moved or path
        raise StagingError(f"it was redirected {_HOPS} times")

    def _ask(self, verb: str, url: str, argument: object = None) -> dict[str, Any]:
        with self._call(verb, url, argument) as (_, answer):
            return answer

    def stat(self, url: str) -> Entry:
        return _entry(self._ask("stat", url))

    @contextlib.contextmanager
    def read(self, url: str, offset: int) -> Iterator[Reading]:
        with self._call("read", url, offset) as (program, answer):
            yield Reading(_entry(answer), offset, _chunks(program))

    def write(self, url: str, upload: Upload) -> None:
        with self._call("write", url, upload.size) as (program, _):
            all(map(program.send, upload.chunks()))
            program.end_input()
            if "error" in (answer := _answer(program)):
                raise _error(answer, _parts(url)[1], self.credentials.for_url(url))

    def list(self, url: str) -> dict[str, bool]:
        return dict(self._ask("list", url)["names"])

    def rename(self, url: str, to: str) -> None:
        self._ask("rename", url, _path(*_parts(to)[2:]))

    def remove(self, url: str) -> None:
        self._ask("remove", url)


STAGER = XRootD
