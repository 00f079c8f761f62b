"""The `[source]`, `[storage]` and `[software]` tables. They are kept in the store, so they hold no secret."""

import os
import re
from typing import Any

from msgspec import Struct

from gapfit.payload import fields, files
from gapfit.payload.errors import FieldError, InputError

LOCAL = "local"
_URL = re.compile(r"(https?)://([\w.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?(/[^\s?#]*)?", re.ASCII | re.IGNORECASE)
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|\[::1\]", re.IGNORECASE)


class Software(Struct, frozen=True):
    """How a site provides the releases that match a pattern."""

    setup: str | None = None
    wrapper: list[str] = []


class SourceSettings(Struct, frozen=True):
    kind: str = LOCAL
    url: str = ""
    queue: str = ""
    token_file: str | None = None
    origin: str | None = None
    label: str = "managed"
    resource_type: str | None = None
    interval: float = 10.0  # for which news is gathered
    hold: float | None = None  # after which a payload that has not started is handed back
    storage: dict[str, str] = {}
    software: dict[str, Software] = {}


def _url(value: Any) -> str:
    if not (found := _URL.fullmatch(url := fields.filled(value).strip())):
        raise InputError('expected an address like "https://server.example.org:25443", with no user or query in it')
    if found[1].lower() == "http" and not _LOOPBACK.fullmatch(found[2]):
        raise InputError("over http:// anyone on the way could read the token and send commands to run: use https://")
    return found[1].lower() + url[len(found[1]) :].rstrip("/")


def _word(value: Any) -> str:
    if not re.fullmatch(r"[!-~]+", word := fields.filled(value).strip()):
        raise InputError(f"expected one word without accents, not {value!r}")
    return word


def read_source(table: dict[str, Any], folder: str) -> SourceSettings:
    checks: dict[str, fields.Check] = {
        "kind": fields.choice(LOCAL, "panda"),
        "url": _url,
        "token_file": lambda it: os.path.abspath(os.path.join(folder, os.path.expanduser(fields.filled(it)))),
        **dict.fromkeys(("queue", "origin", "label", "resource_type"), _word),
        **dict.fromkeys(("interval", "hold"), fields.duration),
    }
    settings = SourceSettings(**fields.check_fields(table, checks, "setting"))
    if "kind" not in table and table:
        raise FieldError("source", '[source] has no `kind`: add kind = "panda"')
    for name in ("url", "queue") if settings.kind != LOCAL else ():
        if not getattr(settings, name):
            raise FieldError("kind", f"a {settings.kind} source needs `{name}`: add it under [source]")
    if settings.kind != LOCAL and settings.token_file and not settings.origin:
        raise FieldError("token_file", 'a token needs `origin`, its organisation and role, like "wlcg.production"')
    return settings


def read_storage(table: dict[str, Any], folder: str) -> dict[str, str]:
    def base(value: Any) -> str:
        if files.scheme_of(url := files.location(fields.filled(value), folder)) == "rucio":
            raise InputError("leave this name out, and Rucio is asked about it")
        return url

    return fields.check_fields(table, dict.fromkeys(table, base))


def read_software(table: dict[str, Any], _: str) -> dict[str, Software]:
    def entry(value: Any) -> Software:
        if not isinstance(value, dict):
            raise InputError('expected a table, like { setup = "module load x" }')
        if dotted := next((name for name, inner in value.items() if isinstance(inner, dict)), None):
            raise InputError(f"a pattern with a dot in it needs quotes, or `{dotted}` is taken for a setting")
        return Software(**fields.check_fields(value, {"setup": fields.shell_lines, "wrapper": fields.words}, "setting"))

    return fields.check_fields(table, dict.fromkeys(table, entry))
