"""One HTTP request, with its redirects and its faults.

It uses the connection pools of requests without a Session, which would read ~/.netrc, keep cookies, and present one
client certificate to every host that a redirect leads to.
"""

import contextlib
import functools
import os
import socket
import ssl
from collections.abc import Iterator
from urllib.parse import urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from gapfit import __version__
from gapfit.stagers import CredentialError, FullError, MissingError, PassingError, StagingError
from gapfit.stagers.base import CHUNK, TIMEOUT, Upload
from gapfit.stagers.credentials import Credential, Credentials

_REDIRECTS = 10
AGENT = f"gapfit/{__version__}"
_HEADERS = {"User-Agent": AGENT, "Accept": "*/*", "Accept-Encoding": "identity"}


def plain_url(url: str) -> str:
    return requests.utils.requote_uri(f"http{url[3:]}" if url.startswith("dav") else url)


def check(response: requests.Response) -> requests.Response:
    if (status := response.status_code) < 300:
        return response
    cause = f"the server answered {status} {response.reason}"
    if status in (401, 403):
        raise CredentialError(f"{cause}: see that [credentials] has a good one for {urlsplit(response.url).netloc}")
    if status in (404, 410):
        raise MissingError(cause)
    if status == 507:
        raise FullError(cause)
    if status in (408, 423, 425, 429) or (status >= 500 and status not in (501, 505)):
        wait = 0.0
        with contextlib.suppress(urllib3.exceptions.InvalidHeader):
            wait = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
        raise PassingError(cause, wait)
    raise StagingError(cause)


def explain(error: BaseException) -> StagingError:
    """By its first cause, since the wrappers around that repeat the address, with any secret in it."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return StagingError(f"the server's certificate is not trusted: {error.verify_message}")
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
        return StagingError("there is no such host")
    if isinstance(error, ssl.SSLError) and error.reason:
        refused = "ALERT" in error.reason and ("CERTIFICATE" in error.reason or "UNKNOWN_CA" in error.reason)
        return (CredentialError if refused else PassingError)(f"TLS failed: {error.reason.lower().replace('_', ' ')}")
    if isinstance(error, TimeoutError):
        return PassingError("the server was silent for too long")
    return PassingError(getattr(error, "strerror", None) or "the connection was cut")


@functools.lru_cache(256)
def _proxies(origin: str) -> dict[str, str]:
    return dict(requests.utils.get_environ_proxies(origin))


class _Body:
    """With a length, since many servers refuse an upload in chunks."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def __len__(self) -> int:
        return self._upload.size

    def __iter__(self) -> Iterator[bytes]:
        return self._upload.chunks()


class Web:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._adapter = HTTPAdapter(pool_connections=16, pool_maxsize=256)
        self._trust = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")

    @contextlib.contextmanager
    def ask(
        self, method: str, url: str, headers: dict[str, str] | None = None, body: Upload | bytes = b""
    ) -> Iterator[requests.Response]:
        url = plain_url(url)
        secure = url.startswith("https:")
        for _ in range(_REDIRECTS):
            exposed = secure and not url.startswith("https:")
            credential = Credential() if exposed else self._credentials.for_url(url)
            response = self.send(method, url, _HEADERS | (headers or {}), body, credential)
            try:
                if not response.is_redirect or (response.status_code == 303 and method not in ("GET", "HEAD")):
                    yield response
                    return
            finally:
                if (
                    (left := response.raw.length_remaining) is not None
                    and left < CHUNK // 16
                    and not response.raw.tell()
                ):
                    response.raw.drain_conn()  # so that the connection is used again
                response.close()
            url = urljoin(url, response.headers["Location"])
            if urlsplit(url).scheme not in ("http", "https"):
                raise StagingError("the server redirects to an address that is not HTTP")
        raise StagingError("the server redirects without end")

    def send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: Upload | bytes,
        credential: Credential,
        timeout: float = TIMEOUT,
    ) -> requests.Response:
        """To this URL alone."""
        request, parts = requests.PreparedRequest(), urlsplit(url)
        if credential.token:
            headers["Authorization"] = f"Bearer {credential.token}"
        data = body if isinstance(body, bytes) else _Body(body) if body.size else b""
        try:
            request.prepare_method(method)
            request.prepare_url(url, None)
            request.prepare_headers(headers)
            request.prepare_body(data, None)
        except requests.exceptions.InvalidHeader:  # its text would show the token
            raise CredentialError(f"the token for {parts.netloc} is not one line of text") from None
        except requests.RequestException:
            raise StagingError("it is not a valid address") from None
        trust, proxies = credential.trust or self._trust or True, _proxies(f"{parts.scheme}://{parts.netloc}")
        try:
            return self._adapter.send(request, True, timeout, trust, credential.proxy, proxies)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise explain(error) from None
