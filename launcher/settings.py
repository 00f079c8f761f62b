"""gapfit.toml."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from gapfit.payload import fields
from gapfit.payload.errors import FieldError, InputError, suggest
from gapfit.payload.text import Toml, at
from gapfit.payload.units import parse_size

DEFAULT_FILE = "gapfit.toml"
SYSTEMS = ("local", "slurm")


class Settings(Struct, frozen=True):
    """The `[batch]` table. Times are in seconds."""

    system: str = "local"
    queue: str | None = None
    account: str | None = None
    submit_args: list[str] = []
    budget_node_hours: float | None = None  # None: unlimited
    mode: str = "backfill"
    poll: float = 30.0
    max_pilots: int = 20
    max_queued: int = 4
    max_staging_out: int = 4
    min_nodes: int = 1
    max_nodes: int = 300
    min_time: float = 300.0
    max_time: float = 12 * 3600.0
    start_timeout: float = 300.0
    cores: int | None = None
    memory: int | None = None
    gpus: int | None = None
    setup: str | None = None
    mpi_launcher: list[str] = []
    mpi_library: str | None = None
    path: str | None = None  # of the file; None if there was none

    @property
    def backfill(self) -> bool:
        return self.mode == "backfill"


def _choice(*options: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if (word := fields.text(value).strip().lower()) not in options:
            raise InputError(f"{value!r} is not supported: {suggest(word, options)}")
        return word

    return check


def _budget(value: Any) -> float | None:
    if str(value).lower() == "unlimited":
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (hours := float(str(value))) < math.inf:
            return hours
    raise InputError(f'expected a number of node-hours or "unlimited", not {value!r}')


_CHECKS: dict[str, fields.Check] = {
    "system": _choice(*SYSTEMS),
    "mode": _choice("backfill", "queue"),
    "budget_node_hours": _budget,
    "memory": parse_size,
    "setup": fields.shell_lines,
    **dict.fromkeys(("queue", "account", "mpi_library"), fields.filled),
    **dict.fromkeys(("submit_args", "mpi_launcher"), fields.words),
    **dict.fromkeys(("poll", "min_time", "max_time", "start_timeout"), fields.duration),
    **dict.fromkeys(("max_pilots", "max_queued", "max_staging_out"), fields.whole(1)),
    **dict.fromkeys(("min_nodes", "max_nodes", "cores", "gpus"), fields.whole(1)),
}


@contextlib.contextmanager
def located(path: str | None) -> Iterator[None]:
    """Add the file and line to an error about one setting."""
    try:
        yield
    except FieldError as error:
        if path is None:
            raise
        document = Toml(path)
        raise at(path, document.line_of(error.field, document.line_of("batch")), error) from None


def _scheduler() -> str | None:
    from gapfit.launcher.batch import detect  # which imports this module

    return detect.scheduler()


def _build(table: dict[str, Any], path: str) -> Settings:
    settings = Settings(**fields.check_fields(table, _CHECKS, "setting"), path=path)
    if "system" not in table and (system := _scheduler()):  # or payloads would run on a login node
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
    for key, value in document.data.items():
        if key != "batch" or not isinstance(value, dict):
            cure = "put it under a line that says [batch]" if key in _CHECKS else "the only table is [batch]"
            raise at(path, document.line_of(key), f"`{key}` is out of place: {cure}")
    with located(path):
        return _build(document.data.get("batch", {}), path)
