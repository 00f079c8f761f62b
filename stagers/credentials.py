"""Who we are to each host, and whether that still holds."""

from typing import Any

from msgspec import Struct

from gapfit.payload.fields import check_fields


class CredentialSettings(Struct, frozen=True):
    """The `[credentials]` table. It is kept in the store, so it names files and holds no secret."""


def read_settings(table: dict[str, Any], folder: str) -> CredentialSettings:
    """Relative paths start from `folder`. Raises FieldError."""
    return CredentialSettings(**check_fields(table, {}, "setting"))


class Credential(Struct, frozen=True):
    """For one host."""

    token: str | None = None
    proxy: str | None = None  # the path of a file with certificates and their key
    trust: str | None = None  # the file or folder of the authorities that vouch for the host. None: the usual ones

    def __repr__(self) -> str:
        return "Credential(...)"


class Credentials:
    def __init__(self, settings: CredentialSettings) -> None:
        self.settings = settings

    def for_url(self, url: str) -> Credential:
        """For this URL's host alone: ask again after each redirect. Any thread may. Raises CredentialError."""
        return Credential()

    def tend(self) -> str | None:
        """Renew what is due, and say what is wrong with any credential, and the cure. None if all are good.

        It may be slow. One thread calls it: before any work is taken, every few seconds, and after a CredentialError.
        """
        return None
