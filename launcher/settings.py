"""gapfit.toml."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from gapfit.launcher.batch import systems
from gapfit.launcher.sources.settings import LOCAL, SourceSettings, read_software, read_source, read_storage
from gapfit.payload import fields
from gapfit.payload.errors import FieldError, InputError
from gapfit.payload.fields import choice
from gapfit.payload.text import Toml, at
from gapfit.payload.units import parse_duration, parse_size
from gapfit.stagers import credentials
from gapfit.stagers.credentials import CredentialSettings

DEFAULT_FILE = "gapfit.toml"
FEW_QUEUED = 4  # pilots, when `max_queued` is unset
SOURCE_PATIENCE = 3600.0  # with storage, since a failure that a source has been told of cannot be retried


class Cap(Struct, frozen=True):
    """A site's wall-time cap on the jobs of up to this many nodes."""

    max_nodes: int
    max_time: float


def capped(caps: Iterable[Cap], nodes: int) -> float:
    """The time that the narrowest cap which holds so many nodes allows."""
    return next((cap.max_time for cap in caps if nodes <= cap.max_nodes), math.inf)


class StagingSettings(Struct, frozen=True):
    """The `[staging]` table."""

    cache_size: int = 50 * 10**9
    transfers: int = 32  # at once, in each direction
    patience: float = 120.0  # for how long a passing fault is retried


class Settings(Struct, frozen=True):
    """The `[batch]` table, and in it the others. Times are in seconds."""

    system: str = "local"
    queue: str | None = None
    account: str | None = None
    submit_args: list[str] = []
    budget_node_hours: float | None = None  # None: unlimited
    mode: str = "backfill"
    yields: bool = msgspec.field(default=True, name="yield")
    yield_grace: float = 10.0
    poll: float = 30.0
    max_pilots: int = 20
    max_queued: int | None = None  # None: a few pilots, whatever else the user has queued
    max_submissions: int = 120  # an hour
    max_staging_out: int = 4
    min_nodes: int = 1
    max_nodes: int = 300
    min_time: float = 300.0
    max_time: float = 12 * 3600.0
    limits: list[Cap] = []  # narrowest first
    start_timeout: float = 300.0
    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None
    setup: str | None = None
    mpi_launcher: list[str] = []
    mpi_library: str | None = None
    template: str | None = None  # an absolute path
    staging: StagingSettings = StagingSettings()
    credentials: CredentialSettings = CredentialSettings()
    source: SourceSettings = SourceSettings()
    path: str | None = None  # of the file; None if there was none

    @property
    def backfill(self) -> bool:
        return self.mode == "backfill"


def _system(value: Any) -> str:
    word = fields.text(value).strip().lower()
    return word if systems.is_built_in(word) else choice(*systems.names())(value)


def _caps(value: Any) -> list[Cap]:
    caps = []
    for entry in value if isinstance(value, list) else [value]:
        checked = fields.check_fields(fields.table(entry), {"max_nodes": fields.whole(1), "max_time": fields.duration})
        if len(checked) < 2:
            raise InputError('each needs both fields, like { max_nodes = 91, max_time = "2h" }')
        caps.append(Cap(**checked))
    return sorted(caps, key=lambda cap: (cap.max_nodes, cap.max_time))


def _budget(value: Any) -> float | None:
    if str(value).lower() == "unlimited":
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (hours := float(str(value))) < math.inf:
            return hours
    raise InputError(f'expected a number of node-hours or "unlimited", not {value!r}')


CHECKS: dict[str, fields.Check] = {
    "system": _system,
    "yield": fields.switch,
    "yield_grace": parse_duration,
    "limits": _caps,
    "mode": choice("backfill", "queue"),
    "budget_node_hours": _budget,
    "memory": parse_size,
    "setup": fields.shell_lines,
    **dict.fromkeys(("queue", "account", "mpi_library", "template"), fields.filled),
    **dict.fromkeys(("submit_args", "mpi_launcher"), fields.words),
    **dict.fromkeys(("poll", "min_time", "max_time", "start_timeout"), fields.duration),
    **dict.fromkeys(("max_pilots", "max_queued", "max_staging_out", "max_submissions"), fields.whole(1)),
    **dict.fromkeys(("min_nodes", "max_nodes", "cores", "gpus"), fields.whole(1)),
}


STAGING_CHECKS: dict[str, fields.Check] = {
    "cache_size": parse_size,
    "transfers": fields.whole(1, 256),
    "patience": parse_duration,
}
# The tables beside [batch]. Each is read with the folder of the file.
TABLES: dict[str, Callable[[dict[str, Any], str], Any]] = {
    "staging": lambda table, _: StagingSettings(**fields.check_fields(table, STAGING_CHECKS, "setting")),
    "credentials": credentials.read_settings,
    "source": read_source,
    "storage": read_storage,
    "software": read_software,
}


@contextlib.contextmanager
def located(path: str | None, table: str = "batch") -> Iterator[None]:
    """Add the file and line to an error about one setting."""
    try:
        yield
    except FieldError as error:
        if path is None:
            raise
        document = Toml(path)
        line, last = document.line_of(table), None
        for key in error.field.split("."):  # through nested tables. A repeated name is the next table of that name
            line, last = document.line_of(key, line + (key == last)), key
        raise at(path, line, error) from None


def _build(table: dict[str, Any], path: str) -> Settings:
    checked = fields.check_fields(table, CHECKS, "setting")
    if "template" in checked:
        file = os.path.join(os.path.dirname(path), os.path.expanduser(checked["template"]))
        checked["template"] = os.path.abspath(file)
        if not os.path.isfile(file):
            raise FieldError("template", f"there is no file {file}: name one, or leave `template` out")
    settings = Settings(yields=checked.pop("yield", True), **checked, path=path)
    if "system" not in table and (system := systems.scheduler()):  # or payloads would run on a login node
        raise FieldError("batch", f'{system} answers here, so say under [batch]: system = "{system}", or "local"')
    if settings.system != "local" and "budget_node_hours" not in table:
        cure = 'add it under [batch], as a number or "unlimited"'
        raise FieldError("system", f"`budget_node_hours` is required on {settings.system}: {cure}")
    if settings.min_nodes > settings.max_nodes:
        raise FieldError("min_nodes", f"`min_nodes` is above `max_nodes`, which is {settings.max_nodes}: lower it")
    if settings.min_time > settings.max_time:
        if "min_time" in table:
            raise FieldError("min_time", "`min_time` is above `max_time`: lower it")
        settings = msgspec.structs.replace(settings, min_time=settings.max_time)
    return settings


def load_settings(path: str | None) -> Settings:
    """From `path`, else from gapfit.toml if there is one, else the defaults."""
    if path is None and not os.path.exists(DEFAULT_FILE):
        return Settings()
    document = Toml(path := path or DEFAULT_FILE)
    tables = {}
    for key, value in document.data.items():
        if key not in ("batch", *TABLES) or not isinstance(value, dict):
            home = "batch" if key in CHECKS else "staging" if key in STAGING_CHECKS else None
            known = ", ".join(f"[{name}]" for name in ("batch", *TABLES))
            cure = f"put it under a line that says [{home}]" if home else f"the tables are {known}"
            raise at(path, document.line_of(key), f"`{key}` is out of place: {cure}")
        if key in TABLES:
            with located(path, key):
                tables[key] = TABLES[key](value, os.path.dirname(os.path.abspath(path)))
    inner = {name: tables.pop(name, {}) for name in ("storage", "software")}
    source = tables["source"] = msgspec.structs.replace(tables.get("source", SourceSettings()), **inner)
    if source.kind != LOCAL and "patience" not in document.data.get("staging", {}):
        tables["staging"] = msgspec.structs.replace(tables.get("staging", StagingSettings()), patience=SOURCE_PATIENCE)
    with located(path):
        return msgspec.structs.replace(_build(document.data.get("batch", {}), path), **tables)
