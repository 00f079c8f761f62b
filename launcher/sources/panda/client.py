"""One call of the server's API, and its envelope."""

import gzip
from typing import Any

import msgspec
import urllib3
from msgspec import Struct

from gapfit.launcher.sources.settings import SourceSettings
from gapfit.stagers import CredentialError, PassingError, StagingError
from gapfit.stagers.credentials import Credentials
from gapfit.stagers.secrets import read_token, scrubbed
from gapfit.stagers.web import AGENT, Web, explain

TIMEOUT = 180.0  # well above the 60 s for which the server collects jobs, since those of a lost reply are lost
# The server compares these letter for letter, and ignores a body whose type names a charset.
_HEADERS = {"Content-Type": "application/json", "Accept": "application/json", "Content-Encoding": "gzip"}


class Envelope(Struct):
    success: bool
    message: str | None = None
    data: Any = None


class Client:
    def __init__(self, settings: SourceSettings, credentials: Credentials) -> None:
        self._settings, self._credentials, self._web = settings, credentials, Web(credentials)

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[Envelope, bytes]:
        """With the reply as it came. A redirect is not followed, so the token goes to this host alone."""
        settings, headers = self._settings, dict(_HEADERS)
        credential = self._credentials.for_url(url := f"{settings.url}/api/v1/{name}")
        if settings.token_file:
            credential = msgspec.structs.replace(credential, token=read_token(settings.token_file))
        elif not (credential.token or credential.proxy):
            cure = "set `token_file` under [source], or add its host to the proxy's `hosts` under [credentials]"
            raise CredentialError(f"there is no credential for {settings.url}: {cure}")
        headers |= {"Origin": settings.origin} if settings.origin and credential.token else {}
        body = gzip.compress(msgspec.json.encode(without_nulls(arguments)), 1)
        try:
            with self._web.send("POST", url, {"User-Agent": AGENT, **headers}, body, credential, TIMEOUT) as response:
                status, content = response.status_code, response.raw.read(decode_content=True)
        except (StagingError, urllib3.exceptions.HTTPError) as error:
            fault = error if isinstance(error, StagingError) else explain(error)
            raise type(fault)(f"{settings.url}: {fault}") from None
        if status == 200:
            try:
                return msgspec.json.decode(content, type=Envelope), content
            except msgspec.MsgspecError:  # its text could show a job's secrets
                raise PassingError(f"{settings.url} did not answer as a PanDA server does: check `url`") from None
        said = f"{settings.url} answered {status} {response.reason}"
        if status in (401, 403):
            words = scrubbed(content[:300].decode(errors="replace"), credential.token)
            raise CredentialError(f"{said} ({words}): check the token or proxy, and `origin`")
        raise PassingError(said) if status >= 500 or status == 429 else StagingError(f"{said}: check `url`")


def without_nulls(arguments: dict[str, Any]) -> dict[str, Any]:
    """The server refuses a null, and takes a key that is left out."""
    return {name: value for name, value in arguments.items() if value is not None}
