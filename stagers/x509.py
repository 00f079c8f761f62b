"""What a proxy file and a folder of CRLs say of themselves."""

import functools
import glob
import os
import re
import time
from datetime import UTC, datetime
from typing import NamedTuple

from gapfit.payload.extras import how_to_install
from gapfit.payload.units import format_duration
from gapfit.stagers import CredentialError

try:
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_private_key
except ModuleNotFoundError:
    raise CredentialError(f"proxies and CRLs need the module cryptography: {how_to_install('x509')}") from None

_PROXY_INFO, _VOMS = "1.3.6.1.5.5.7.1.14", "1.3.6.1.4.1.8005.100.100.5"
_INHERIT_ALL = bytes.fromhex("06082b06010505071501")  # RFC 3820's policy of a full proxy, in DER
_VALIDITY = re.compile(rb"\x30\x22\x18\x0f\d{14}Z\x18\x0f(\d{14})Z")  # of an attribute certificate, in DER


class Facts(NamedTuple):
    expires: float  # the first certificate of the chain to do so
    attributes_expire: float | None  # None: it has no VOMS attributes
    full: bool
    authority: str

    @property
    def left(self) -> float:
        return min(self.expires, self.attributes_expire or self.expires) - time.time()

    def fault(self, least: float) -> str | None:
        """What keeps it from being used for `least` seconds more."""
        if not self.full:
            return "is a limited proxy, not a full one"
        if (left := self.left) >= least:
            return None
        voms = (self.attributes_expire or self.expires) < self.expires
        if left <= 0:
            return f"{'has VOMS attributes that ' * voms}expired {format_duration(-left)} ago"
        return f"has only {format_duration(left)} left{' on its VOMS attributes' * voms}"


def _extension(certificate: x509.Certificate, oid: str) -> bytes:
    return next((it.value.public_bytes() for it in certificate.extensions if it.oid.dotted_string == oid), b"")


@functools.lru_cache(maxsize=4)
def _parse(content: bytes) -> Facts:
    chain = x509.load_pem_x509_certificates(content)
    policies = [info for certificate in chain if (info := _extension(certificate, _PROXY_INFO))]
    if load_pem_private_key(content, None).public_key() != chain[0].public_key() or not 0 < len(policies) < len(chain):
        raise ValueError
    ends = _VALIDITY.findall(next(filter(None, (_extension(certificate, _VOMS) for certificate in chain)), b""))
    return Facts(
        min(certificate.not_valid_after_utc.timestamp() for certificate in chain),
        datetime.strptime(min(ends).decode(), "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp() if ends else None,
        all(_INHERIT_ALL in policy for policy in policies),
        chain[len(policies)].issuer.rfc4514_string(),
    )


def inspect(path: str, name: str) -> Facts:
    """Messages call it `name`."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise CredentialError(f"{name} is open to other users, so grid programs refuse it: chmod it to 600")
            return _parse(file.read())
    except OSError as error:
        raise CredentialError(f"cannot read {name}: {error.strerror}") from None
    except ValueError, TypeError, UnsupportedAlgorithm:
        cure = "make one with voms-proxy-init or grid-proxy-init"
        raise CredentialError(f"{name} is not an RFC 3820 proxy with its key and chain: {cure}") from None


def crl_expiries(folder: str) -> dict[str, float]:
    """When each authority's CRL runs out. One that cannot be read is listed by its file, as long expired."""
    expiries: dict[str, float] = {}
    for name in glob.glob("*.r[0-9]", root_dir=folder):
        try:
            with open(f"{folder}/{name}", "rb") as file:
                crl = x509.load_pem_x509_crl(file.read())
        except OSError, ValueError:
            expiries[name] = 0
            continue
        if crl.next_update_utc:
            authority = crl.issuer.rfc4514_string()
            expiries[authority] = max(crl.next_update_utc.timestamp(), expiries.get(authority, 0))
    return expiries
