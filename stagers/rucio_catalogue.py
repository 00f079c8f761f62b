"""The Rucio server that the user's rucio.cfg names. It knows where files are, and moves none."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import requests
from rucio.common import exception
from rucio.common.config import config_get

from gapfit.stagers import CredentialError, MissingError, PassingError, StagingError
from gapfit.stagers.base import TIMEOUT
from gapfit.stagers.credentials import Credentials
from gapfit.stagers.secrets import scrubbed

try:
    from rucio.client import Client
except exception.ConfigLoadingError:  # it reads that file as it is imported
    raise StagingError("rucio.cfg cannot be read: check RUCIO_CONFIG, where gapfit starts") from None

_SILENT = logging.Logger("rucio", logging.CRITICAL + 1)  # it would log passwords among its headers
_PASSING = (
    *(exception.ServerConnectionException, exception.DatabaseException, exception.ServiceUnavailable),
    *(requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError),
)


class _Client(Client):  # type: ignore[misc]
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "session":
            value.max_redirects = 0  # its token and password are headers that would follow one to any host
        super().__setattr__(name, value)


class Catalogue:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._client: _Client | None = None
        self._lock = threading.Lock()  # its client is not made for threads

    def _connect(self) -> _Client:
        credential, creds = self._credentials.for_url(host := config_get("client", "auth_host")), None
        kind = config_get("client", "auth_type")
        if kind == "oidc":
            raise StagingError("Rucio's oidc login needs a person: use another `auth_type` in rucio.cfg")
        if kind == "x509_proxy":
            if not credential.proxy:
                raise CredentialError(f"rucio.cfg asks for a proxy: add the host of {host} to the proxy's `hosts`")
            creds = {"client_proxy": credential.proxy}
        return _Client(auth_type=kind, creds=creds, ca_cert=credential.trust, timeout=TIMEOUT, logger=_SILENT)

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        """Its lists are lazy, so read them inside."""
        try:
            with self._lock:
                self._client = self._client or self._connect()
                yield self._client
        except StagingError:
            raise
        except exception.ConfigNotFound:
            raise StagingError("there is no rucio.cfg: set RUCIO_CONFIG to its path, where gapfit starts") from None
        except exception.ConfigLoadingError:  # it quotes the file
            raise StagingError("rucio.cfg cannot be read: check it with `rucio whoami`") from None
        except requests.TooManyRedirects:
            raise StagingError("the Rucio server redirects: name its real address in rucio.cfg") from None
        except Exception as error:  # the client lets those of many libraries through
            said = f"Rucio: {scrubbed(str(error))}"
            if isinstance(error, exception.DataIdentifierNotFound | exception.ScopeNotFound):
                raise MissingError(said) from None
            if isinstance(error, exception.CannotAuthenticate):
                raise CredentialError(said) from None
            raise (PassingError if isinstance(error, _PASSING) else StagingError)(said) from None
