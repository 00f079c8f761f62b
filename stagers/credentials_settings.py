"""The `[credentials]` table. It is kept in the store, so it names files and holds no secret."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from gapfit.payload import fields
from gapfit.payload.errors import FieldError, InputError
from gapfit.payload.units import format_duration

GRID_TRUST = "/etc/grid-security/certificates"
_HOST = re.compile(r"(?:([a-z]+)://)?((?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/*")


class Host(Struct, frozen=True):
    name: str  # or `*.` and a domain
    port: int | None = None  # None: any
    plain: bool = False  # whether a token may go there unencrypted


class Token(Struct, frozen=True):
    file: str
    hosts: list[Host]
    trust: str | None = None


class Proxy(Struct, frozen=True):
    file: str
    hosts: list[Host]
    trust: str = GRID_TRUST
    min_lifetime: float = 600.0
    renew_below: float = 4 * 3600.0
    lifetime: float = 24 * 3600.0  # as asked of MyProxy
    myproxy: list[Host] = []
    myproxy_user: str | None = None
    myproxy_passphrase_file: str | None = None
    voms: list[str] = []
    command: str | None = None


class Crls(Struct, frozen=True):
    folder: str = GRID_TRUST
    every: float = 6 * 3600.0
    command: str | None = None


class S3(Struct, frozen=True):
    endpoint: str | None = None
    buckets: list[str] = []  # none: all that no other entry names
    file: str | None = None
    profile: str = "default"
    region: str | None = None
    trust: str | None = None


class CredentialSettings(Struct, frozen=True):
    trust: str | None = None
    token: list[Token] = []
    proxy: Proxy | None = None
    crls: Crls | None = None
    s3: list[S3] = []
    rucio_rse: str | None = None
    gfal_redirects: bool = False
    time_limit: float = 120.0  # of one try at a renewal
    retry_every: float = 60.0
    folder: str = "/"  # where commands start


def _several(value: Any) -> list[str]:
    if not (words := [fields.filled(word).strip() for word in (value if isinstance(value, list) else [value])]):
        raise InputError("is empty: name at least one")
    return words


def _hosts(value: Any) -> list[Host]:
    hosts = []
    for word in _several(value):
        if not (found := _HOST.fullmatch(word.lower())):
            raise InputError('each must be one host, like "se.example.org", "se.example.org:1094" or "*.example.org"')
        hosts.append(Host(found[2].strip("[]"), int(found[3]) if found[3] else None, found[1] in ("http", "dav")))
    return hosts


def _endpoint(value: Any) -> str:
    if not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url := fields.filled(value).strip()):
        raise InputError('expected an address like "https://s3.example.org", with no keys in it')
    return url


def _entry[S: Struct](kind: type[S], name: str, value: Any, checks: Mapping[str, fields.Check], **defaults: Any) -> S:
    """`name` leads to the table's line, as `FieldError.field` does."""
    if not isinstance(value, dict):  # not shown: it may be the secret itself
        raise FieldError(name, f"`{kind.__name__.lower()}` must be a table, which names a `file` and holds no secret")
    try:
        checked = defaults | fields.check_fields(value, checks, "setting")
    except FieldError as error:
        raise FieldError(f"{name}.{error.field}", str(error)) from None
    for field in msgspec.structs.fields(kind):
        if field.required and field.name not in checked:
            raise FieldError(name, f"this `{kind.__name__.lower()}` has no `{field.name}`: add it")
    return kind(**checked)


def _entries[S: Struct](kind: type[S], name: str, value: Any, checks: Mapping[str, fields.Check]) -> list[S]:
    items = value if isinstance(value, list) else [value]
    return [_entry(kind, ".".join([name] * number), item, checks) for number, item in enumerate(items, 1)]


def _proxy(value: Any, path: Callable[[Any], str], trust: str) -> Proxy:
    checks: dict[str, fields.Check] = {
        **dict.fromkeys(("file", "trust", "myproxy_passphrase_file"), path),
        **dict.fromkeys(("hosts", "myproxy"), _hosts),
        **dict.fromkeys(("min_lifetime", "renew_below", "lifetime"), fields.duration),
        "myproxy_user": fields.filled,
        "voms": _several,
        "command": fields.shell_lines,
    }
    proxy = _entry(Proxy, "proxy", value, checks, trust=trust)
    if proxy.myproxy and not proxy.myproxy_user:
        raise FieldError("proxy.myproxy", "`myproxy` needs `myproxy_user`: add the name that `myproxy-init` was given")
    if proxy.myproxy and proxy.lifetime <= proxy.renew_below:
        cure = f"make it longer than `renew_below`, which is {format_duration(proxy.renew_below)}"
        raise FieldError("proxy.lifetime", f"with this `lifetime` a new proxy is already due for renewal: {cure}")
    if (proxy.myproxy or proxy.command) and proxy.renew_below <= proxy.min_lifetime:
        cure = f"make it longer than `min_lifetime`, which is {format_duration(proxy.min_lifetime)}"
        raise FieldError("proxy.renew_below", f"with this `renew_below` work would stop before each renewal: {cure}")
    return proxy


def read_settings(table: dict[str, Any], folder: str) -> CredentialSettings:
    """Relative paths start from `folder`. Raises FieldError."""

    def path(value: Any) -> str:
        return os.path.abspath(os.path.join(folder, os.path.expanduser(os.path.expandvars(fields.filled(value)))))

    checks: dict[str, fields.Check] = {
        **dict.fromkeys(("token", "proxy", "crls", "s3"), lambda value: value),
        **dict.fromkeys(("time_limit", "retry_every"), fields.duration),
        "trust": path,
        "rucio_rse": fields.filled,
        "gfal_redirects": fields.switch,
    }
    found = fields.check_fields(table, checks, "setting")
    trust = found.get("trust") or os.path.abspath(os.environ.get("X509_CERT_DIR") or GRID_TRUST)
    if "token" in found:
        found["token"] = _entries(Token, "token", found["token"], {"file": path, "hosts": _hosts, "trust": path})
    if "proxy" in found:
        found["proxy"] = _proxy(found["proxy"], path, trust)
        trust = found["proxy"].trust
    if "crls" in found:
        checks = {"folder": path, "every": fields.duration, "command": fields.shell_lines}
        found["crls"] = _entry(Crls, "crls", found["crls"], checks, folder=trust)
    if "s3" in found:
        checks = {"endpoint": _endpoint, "buckets": _several, "file": path, "trust": path}
        found["s3"] = _entries(S3, "s3", found["s3"], checks | dict.fromkeys(("profile", "region"), fields.filled))
    return CredentialSettings(**found, folder=folder)
