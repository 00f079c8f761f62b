"""Hold a launcher to its site's rules, so that it asks for nothing that the submit filter would refuse."""

import math
import os
import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gapfit.launcher.rules.model import Rules, Scope
from gapfit.launcher.rules.reader import CEILINGS, load_rules
from gapfit.launcher.settings import FEW_QUEUED, Cap, Settings, capped
from gapfit.payload.errors import GapfitError
from gapfit.payload.units import format_duration, plural

DEFAULT_FILE = "/etc/gapfit/site.toml"
_TIMES = ("poll", "min_time", "max_time", "yield_grace", "start_timeout")
# For each thing that the rules judge: the setting to use, and the words with which sbatch and qsub would override it.
_OVERRIDES = {
    "queue": ("queue", r"-p|--partition", r"-q"),
    "account": ("account", r"-A|--account", r"-A"),
    "nodes": ("max_nodes", r"-N|--nodes", r"(-l|.*,)?nodes="),
    "walltime": ("max_time", r"-t|--time(=|$)", r"(-l|.*,)?(walltime|h_rt)="),
}


class Ruling(Struct, frozen=True):
    settings: Settings
    paused: str | None = None  # why no new pilot may be submitted
    notes: list[str] = []  # what was changed
    clashes: bool = False  # the pause is for the user to end, with other settings


def hold(settings: Settings, queue: str | None = None) -> Ruling:
    """The user's own `settings`, within the rules as they are now. `queue` is where pilots go if they name none."""
    try:
        if (path := rules_file()) is None:
            return Ruling(settings)
        return _apply(load_rules(path), settings, queue)
    except GapfitError as error:
        return Ruling(settings, f"the site's rules cannot be applied, so tell its operators: {error}")


def rules_file() -> str | None:
    if path := os.environ.get("GAPFIT_SITE"):
        return os.path.abspath(path)
    try:
        os.lstat(DEFAULT_FILE)
    except FileNotFoundError:
        return None
    except OSError:
        pass  # there may be rules, and reading them will say what is wrong
    return DEFAULT_FILE


def _apply(rules: Rules, own: Settings, queue: str | None) -> Ruling:
    options = {name: value for name in ("queue", "account") if (value := getattr(own, name))}
    if own.system != "local":
        for name in ("queue", "account"):
            if name not in options and (value := rules.default(name, options)):
                options[name] = value
    scopes = rules.scopes({"queue": queue or "", **options})
    held = _shaped(_lowered(replace(own, **options), rules.launcher), scopes)
    clash = _clash(rules, held, scopes)
    if held.min_nodes > held.max_nodes:
        least, most = plural(held.min_nodes, "node"), held.max_nodes
        clash = clash or f"the site wants at least {least} in a job here, and `max_nodes` is {most}"
        held = replace(held, min_nodes=most)
    if rules.launcher.get("paused"):
        reason = f": {rules.launcher['reason']}" if "reason" in rules.launcher else ""
        return Ruling(held, f"the site has paused all launchers in {rules.path}{reason}", _notes(own, held))
    return Ruling(held, clash, _notes(own, held), bool(clash))


def _lowered(settings: Settings, ceilings: dict[str, Any]) -> Settings:
    changes: dict[str, Any] = {"poll": max(settings.poll, ceilings.get("min_poll", 0))}
    for name in CEILINGS:
        if (value := getattr(settings, name)) is None:
            value = FEW_QUEUED if name == "max_queued" else math.inf
        if ceilings.get(name) is not None and ceilings[name] < value:
            changes[name] = ceilings[name]
    if ceilings.get("yield"):  # or mode = "queue" would be a way round it
        changes |= {"yields": True, "mode": "backfill"}
    return replace(settings, **{"mode": ceilings.get("mode", settings.mode), **changes})


def _shaped(settings: Settings, scopes: list[Scope]) -> Settings:
    max_nodes = min([settings.max_nodes, *(scope.max_nodes for scope in scopes if scope.max_nodes)])
    min_nodes = max(min(settings.min_nodes, max_nodes), *(scope.min_nodes for scope in scopes))
    max_time = min(settings.max_time, *(scope.max_walltime for scope in scopes))
    limits = settings.limits
    if theirs := [scope.limits for scope in scopes if scope.limits]:
        # Each list is a staircase, and the lowest of them all can change only where one of them does.
        lists = [limits, *theirs]
        edges = sorted({cap.max_nodes for caps in lists for cap in caps})
        limits = [Cap(edge, min(capped(caps, edge) for caps in lists)) for edge in edges]
    widths = [max_nodes, *(cap.max_nodes for cap in limits if min_nodes <= cap.max_nodes < max_nodes)]
    min_time = min(settings.min_time, max_time, max(capped(limits, nodes) for nodes in widths))
    return replace(
        settings, min_nodes=min_nodes, max_nodes=max_nodes, min_time=min_time, max_time=max_time, limits=limits
    )


def _clash(rules: Rules, settings: Settings, scopes: list[Scope]) -> str | None:
    if settings.system == "local":
        return None
    if settings.system == "torque" and rules.submit_with == "msub":
        return "the site takes jobs only through msub, and pilots are submitted with qsub"
    limited = any(scope.counts_nodes or scope.max_walltime < math.inf for scope in scopes)
    for name, (setting, sbatch, qsub) in _OVERRIDES.items():
        pattern = re.compile(sbatch if settings.system == "slurm" else qsub)
        if rules.named.get(name, limited) and (word := next(filter(pattern.match, settings.submit_args), None)):
            return f"{word!r} in `submit_args` cannot be held to the site's rules: use `{setting}` instead"
    for scope in scopes:
        for name in ("queue", "account"):
            if name in scope.require and not getattr(settings, name):
                return f"every job {scope.whom} must name its {name}: set `{name}` under [batch]"
    return None


def _notes(own: Settings, held: Settings) -> list[str]:
    notes = []
    for field, name in zip(Settings.__struct_fields__, Settings.__struct_encode_fields__, strict=True):
        if (value := getattr(held, field)) != getattr(own, field):
            notes.append(f"the site sets `{name}` to {_shown(name, value)}")
    return notes


def _shown(name: str, value: Any) -> str:
    if name == "limits":
        return ", ".join(f"{format_duration(cap.max_time)} up to {plural(cap.max_nodes, 'node')}" for cap in value)
    if name in _TIMES:
        return format_duration(value)
    return "true" if value is True else str(value).removesuffix(".0" if isinstance(value, float) else "")
