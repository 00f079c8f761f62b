"""Who we are to each host, and whether that still holds."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property, partial

from msgspec import Struct

from gapfit.payload.files import GFAL, scheme_of
from gapfit.payload.units import format_duration, plural
from gapfit.stagers import CredentialError
from gapfit.stagers.credentials_settings import S3, CredentialSettings, Host, Token, read_settings
from gapfit.stagers.secrets import read_keys, read_token
lazy from gapfit.stagers.renewal import CrlKeeper, ProxyKeeper, check_proxy

__all__ = ["Credential", "CredentialSettings", "Credentials", "read_settings"]

_PORTS = {"http": 80, "dav": 80, "https": 443, "davs": 443, "root": 1094, "roots": 1094, "gsiftp": 2811, "srm": 8443}
_ENCRYPTED = ("https", "davs", "roots", "root")  # XRootD shows a token only over TLS
# Stricter than any client, so that none can see another host in a URL than we do.
_AUTHORITY = re.compile(r"[^:]+://(?:[\w.-]+@)?([\w.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?(?:[/?]|$)", re.ASCII)


class Credential(Struct, frozen=True):
    """For one host."""

    token: str | None = None
    proxy: str | None = None  # the path of a file with certificates and their key
    trust: str | None = None  # the file or folder of the authorities that vouch for the host. None: the usual ones

    def __repr__(self) -> str:
        return "Credential(...)"

    def variables(self) -> dict[str, str]:
        """For a grid program, which would otherwise look for credentials in their usual places."""
        found = dict.fromkeys(("X509_USER_PROXY", "BEARER_TOKEN_FILE"), os.devnull)
        found |= {"X509_USER_PROXY": self.proxy} if self.proxy else {}
        found |= {"BEARER_TOKEN": self.token} if self.token else {}
        if self.trust:
            found["X509_CERT_DIR" if os.path.isdir(self.trust) else "X509_CERT_FILE"] = self.trust
        return found


def _matches(url: str, hosts: Iterable[Host]) -> list[Host]:
    if not (found := _AUTHORITY.match(url.lower())):
        return []
    name, port = found[1].strip("[]"), int(found[2]) if found[2] else _PORTS.get(scheme_of(url))
    return [
        host
        for host in hosts
        if host.port in (None, port) and (name.endswith(host.name[1:]) if host.name[0] == "*" else name == host.name)
    ]


class Credentials:
    def __init__(self, settings: CredentialSettings) -> None:
        self.settings = settings
        # As of the last `tend`:
        self.good: list[str] = []
        self.warnings: list[str] = []

    def for_url(self, url: str) -> Credential:
        """For this URL's host alone: ask again after each redirect. Any thread may. Raises CredentialError."""
        url = url.removeprefix(GFAL)
        token, proxy, trust = None, None, self.settings.trust
        if (ours := self.settings.proxy) and _matches(url, ours.hosts):
            check_proxy(ours, 0)  # to a client, a server's refusal looks like a network fault
            proxy, trust = ours.file, ours.trust
        for entry in self.settings.token:
            if any(host.plain or scheme_of(url) in _ENCRYPTED for host in _matches(url, entry.hosts)):
                token, trust = read_token(entry.file), entry.trust or trust
                break
        return Credential(token, proxy, trust)

    def tend(self) -> str | None:
        """Renew what is due, and say what is wrong with any credential, and the cure. None if all are good.

        It may be slow. One thread calls it: before any work is taken, every few seconds, and after a CredentialError.
        """
        settings, good, faults = self.settings, [], []
        checks: list[Callable[[], str]] = [self._tend_crls] * bool(settings.crls)  # first, since a renewal needs them
        checks += [self._tend_proxy] * bool(settings.proxy)
        checks += [partial(self._check_token, entry) for entry in settings.token]
        checks += [partial(self._check_keys, entry) for entry in settings.s3 if entry.file]
        self.warnings = []
        for check in checks:
            try:
                good.append(check())
            except (CredentialError, OSError) as error:
                faults.append(str(error))
        self.good = good
        return "; ".join(dict.fromkeys(faults)) or None

    @cached_property
    def _proxy(self) -> ProxyKeeper:
        assert self.settings.proxy
        return ProxyKeeper(self.settings, self.settings.proxy)

    @cached_property
    def _crls(self) -> CrlKeeper:
        assert self.settings.crls
        return CrlKeeper(self.settings, self.settings.crls)

    def _tend_proxy(self) -> str:
        facts = self._proxy.tend()
        self.warnings += filter(None, [self._proxy.warning])
        attributes = ", VOMS attributes included" * bool(facts.attributes_expire)
        return f"the proxy is a full one, and good for {format_duration(facts.left)}{attributes}"

    def _tend_crls(self) -> str:
        self._crls.tend()
        self.warnings += filter(None, [self._crls.warning])
        return f"found {plural(len(self._crls.expiries), 'CRL')}"

    def _check_token(self, entry: Token) -> str:
        read_token(entry.file)
        return f"a token is in {entry.file}"

    def _check_keys(self, entry: S3) -> str:
        read_keys(entry.file or "", entry.profile)
        return f"S3 keys are in {entry.file}"
