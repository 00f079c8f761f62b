"""A job as the server describes it, whose files come as lists that line up by position."""

import itertools
from typing import Any

from msgspec import Struct

from gapfit.payload import files
from gapfit.payload.errors import InputError

_OTHER_PROTOCOLS = ("eventService", "eventServiceMerge", "cloneJob", "isHPO")
_CHECKSUMS = {"ad": "adler32", "md5": "md5"}


class File(Struct):
    name: str
    scope: str
    storage: str
    checksum: str | None = None
    optional: bool = False
    url: str = ""

    @property
    def did(self) -> str:
        return f"{self.scope}:{self.name}"


def _text(value: Any) -> str:
    return "" if value in (None, "NULL") else str(value)


def _checksum(text: str) -> str | None:
    kind, _, digits = text.rpartition(":")
    return files.checksum(f"{_CHECKSUMS.get(kind or 'md5', kind)}:{digits}") if text else None


class Job:
    """Its fields may be secret, so it has no way of showing them."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields
        self.id, self.attempt = int(fields["PandaID"]), int(fields["attemptNr"])

    def text(self, name: str) -> str:
        return _text(self._fields.get(name))

    def number(self, name: str) -> int:
        """0 if it is not known."""
        try:
            return int(float(self.text(name) or 0))
        except ValueError, OverflowError:
            raise InputError(f"its {name} is not a number") from None

    def column(self, name: str) -> list[str]:
        return [_text(cell) for cell in self.text(name).split(",")] if self.text(name) else []

    def check_protocol(self) -> None:
        for name in _OTHER_PROTOCOLS:
            if self.text(name).lower() not in ("", "false", "0"):
                raise InputError(f"it is marked {name}, which gapfit does not support")

    def inputs(self) -> list[File]:
        columns = map(self.column, ("inFiles", "scopeIn", "ddmEndPointIn", "checksum"))
        rows = itertools.zip_longest(*columns, fillvalue="")
        return list({name: File(name, scope, at, _checksum(sum_)) for name, scope, at, sum_ in rows if name}.values())

    def outputs(self) -> list[File]:
        """With the log, which `scopeOut` leaves out."""
        scopes, optional, found = iter(self.column("scopeOut")), self.column("allowNoOutput"), []
        for name, storage in itertools.zip_longest(
            self.column("outFiles"), self.column("ddmEndPointOut"), fillvalue=""
        ):
            if name.startswith("regex|"):
                raise InputError("it names outputs by a pattern, which gapfit does not support")
            if name:
                scope = self.text("scopeLog") if name == self.text("logFile") else next(scopes, "")
                found.append(File(name, scope, storage, optional=name in optional))
        return found

    def lists(self) -> dict[str, bytes]:
        """The files of names that it wants made."""
        entries = (entry.partition(":") for entry in self.text("writeToFile").split("^") if entry)
        return {name: "".join(f"{it}\n" for it in names.split(",")).encode() for name, _, names in entries}
