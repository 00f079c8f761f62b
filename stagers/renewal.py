"""Keeping the proxy and the CRLs fresh."""

import contextlib
import logging
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial

from gapfit.payload.units import format_duration
from gapfit.stagers import CredentialError, StagingError, x509
from gapfit.stagers.credentials_settings import CredentialSettings, Crls, Host, Proxy
from gapfit.stagers.programs import Program
from gapfit.stagers.secrets import read_secret

_MYPROXY_PORT = 7512
_CRL_LIMIT = 5  # times that of a renewal: it asks a hundred servers, one after another

log = logging.getLogger("gapfit")


def check_proxy(proxy: Proxy, least: float) -> x509.Facts:
    facts = x509.inspect(proxy.file, name := f"the proxy {proxy.file}")
    if fault := facts.fault(least) or ("has no VOMS attributes" if proxy.voms and not facts.attributes_expire else ""):
        raise CredentialError(f"{name} {fault}: put a new one there")
    return facts


class ProxyKeeper:
    def __init__(self, settings: CredentialSettings, proxy: Proxy) -> None:
        self._settings, self._proxy = settings, proxy
        self._next_try = 0.0
        self.warning: str | None = None

    def tend(self) -> x509.Facts:
        """Raises CredentialError if it is not fit for new work."""
        try:
            check_proxy(self._proxy, self._proxy.renew_below)
            self.warning = None
        except CredentialError:
            if (self._proxy.myproxy or self._proxy.command) and time.monotonic() >= self._next_try:
                self._renew()
        try:
            return check_proxy(self._proxy, self._proxy.min_lifetime)
        except CredentialError as error:
            raise CredentialError("; ".join(filter(None, (str(error), self.warning)))) from None

    def _renew(self) -> None:
        ways: list[tuple[str, Callable[[str], None]]] = [
            (f"MyProxy {host.name}:{host.port or _MYPROXY_PORT}", partial(self._logon, host))
            for host in self._proxy.myproxy
        ]
        ways += [("`command`", self._command)] * bool(self._proxy.command)
        failures, pause = [], self._settings.retry_every
        for name, way in ways:
            try:
                facts = self._replace(way)
            except (StagingError, OSError) as error:
                failures.append(f"{name}: {error}")
                continue
            log.info("renewed the proxy from %s, for %s", name, format_duration(facts.left))
            self.warning = None
            if facts.left < self._proxy.renew_below:  # the server caps lifetimes, and would be asked without end
                pause = max(pause, (facts.left - self._proxy.min_lifetime) / 2)
            break
        else:
            self.warning = f"renewing the proxy failed ({'; '.join(failures)})"
            log.warning("%s", self.warning)
        self._next_try = time.monotonic() + pause

    def _replace(self, way: Callable[[str], None]) -> x509.Facts:
        """The old one stays unless the new one is good, and better."""
        proxy, target, old = self._proxy, os.path.realpath(self._proxy.file), None
        with contextlib.suppress(CredentialError):
            old = x509.inspect(target, "the proxy")
        with tempfile.TemporaryDirectory(prefix=".gapfit-", dir=os.path.dirname(target)) as folder:
            way(fresh := f"{folder}/proxy")
            new = x509.inspect(fresh, "the new proxy")
            if fault := new.fault(proxy.min_lifetime):
                raise CredentialError(f"the new proxy {fault}")
            if (proxy.voms or (old and old.attributes_expire)) and not new.attributes_expire:
                raise CredentialError("the new proxy has no VOMS attributes: ask for them with `voms` or in `command`")
            if old and old.full and (old.attributes_expire or not proxy.voms) and new.left < old.left + 1:
                raise CredentialError("the new proxy lasts no longer than the old one")
            with open(fresh, "rb") as file:
                os.fsync(file.fileno())
            os.replace(fresh, target)
        return new

    def _logon(self, host: Host, fresh: str) -> None:
        proxy, passphrase = self._proxy, ""
        argv = ["myproxy-logon", "--quiet", "--pshost", host.name, "--psport", str(host.port or _MYPROXY_PORT)]
        argv += [f"--username={proxy.myproxy_user}", "--proxy_lifetime", str(math.ceil(proxy.lifetime / 3600))]
        argv += ["--out", fresh, *(f"--voms={voms}" for voms in proxy.voms)]
        if proxy.myproxy_passphrase_file:
            argv.append("--stdin_pass")
            passphrase = read_secret(proxy.myproxy_passphrase_file, "passphrase file").rstrip("\n") + "\n"
        else:
            argv += ["--no_passphrase", "--authorization", proxy.file]
        env = {"X509_CERT_DIR": proxy.trust, "X509_USER_PROXY": proxy.file}
        Program(argv, env, self._settings.time_limit).run(passphrase)

    def _command(self, fresh: str) -> None:
        """It works on a copy, so that no transfer sees half a proxy."""
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(self._proxy.file, fresh)
        env = {name: os.environ[name] for name in ("X509_USER_CERT", "X509_USER_KEY") if name in os.environ}
        env |= {"X509_CERT_DIR": self._proxy.trust, "X509_USER_PROXY": fresh}
        _shell(self._proxy.command or "", env, self._settings.time_limit, self._settings.folder)


def _shell(lines: str, env: dict[str, str], limit: float, folder: str) -> None:
    Program(["bash", "-e", "-o", "pipefail", "-c", lines], env, limit, name="it", cwd=folder).run()


class CrlKeeper:
    """It goes by the CRLs' own dates, since fetch-crl exits 0 on most failures."""

    def __init__(self, settings: CredentialSettings, crls: Crls) -> None:
        self._settings, self._crls = settings, crls
        self._next_fetch = self._next_look = 0.0
        self._failure: str | None = None
        self.expiries: dict[str, float] = {}

    @property
    def warning(self) -> str | None:
        stale = sorted(name for name, expiry in self.expiries.items() if expiry < time.time())
        found = f"these CRLs in {self._crls.folder} have expired: {'; '.join(stale[:5])}" if stale else None
        found = found if self.expiries else f"there is no CRL in {self._crls.folder}"
        return "; ".join(filter(None, (found, self._failure))) or None

    def tend(self) -> None:
        """Among many authorities one is always behind, so only that of our own proxy stops the work."""
        if fetch := time.monotonic() >= self._next_fetch:
            self._fetch()
            self._next_fetch = time.monotonic() + self._crls.every
        if fetch or time.monotonic() >= self._next_look:
            self.expiries = x509.crl_expiries(self._crls.folder)
            self._next_look = time.monotonic() + self._settings.retry_every
        if fetch and self.warning:
            log.warning("%s", self.warning)
        authority = ""
        if proxy := self._settings.proxy:
            with contextlib.suppress(CredentialError):  # which is the other keeper's to tell
                authority = x509.inspect(proxy.file, "the proxy").authority
        if self.expiries.get(authority, math.inf) < time.time():
            self._next_fetch = min(self._next_fetch, time.monotonic() + self._settings.retry_every)
            cure = self._failure or "see that `fetch-crl` can reach its address, and write there"
            raise CredentialError(f"the CRL of {authority} in {self._crls.folder} has expired: {cure}")

    def _fetch(self) -> None:
        crls, limit = self._crls, self._settings.time_limit * _CRL_LIMIT
        try:
            if crls.command:
                _shell(crls.command, {"X509_CERT_DIR": crls.folder}, limit, self._settings.folder)
            else:
                # The system's settings hide failures for a day, and keep state where only root can write.
                with tempfile.NamedTemporaryFile() as empty:
                    argv = ["fetch-crl", "-c", empty.name, "-l", crls.folder, "-a", "0", "-T", "20", "-p", "4"]
                    Program(argv, {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin"}, limit).run()
            self._failure = None
        except (StagingError, OSError) as error:
            self._failure = f"fetching CRLs failed ({error})"
