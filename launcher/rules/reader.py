"""The rules file."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from gapfit.launcher.rules.model import OPTIONS, Rules, Scope
from gapfit.launcher.settings import CHECKS, Cap
from gapfit.payload import fields
from gapfit.payload.errors import FieldError, InputError
from gapfit.payload.fields import choice
from gapfit.payload.text import Toml, at

# The [batch] settings that [launcher] can put a ceiling on, under their own names.
CEILINGS = (
    *("max_pilots", "max_queued", "max_submissions", "max_staging_out", "max_nodes"),
    *("max_time", "yield_grace", "start_timeout", "budget_node_hours"),
)
_KINDS = ("queue", "account", "user")


def _walltime(value: Any) -> float:
    if (seconds := fields.duration(value)) < 1:
        raise InputError("must be at least one second")
    return seconds // 1


def _matching(pattern: str, wanted: str) -> fields.Check:
    def check(value: Any) -> str:
        if not re.fullmatch(pattern, word := fields.text(value), re.ASCII):
            raise InputError(f"expected {wanted}, not {value!r}")
        return word

    return check


def _required(value: Any) -> list[str]:
    return [choice(*OPTIONS)(word) for word in fields.words([value] if isinstance(value, str) else value)]


def _caps(value: Any) -> list[Cap]:
    caps = []
    for entry in value if isinstance(value, list) else [value]:
        cap = fields.check_fields(fields.table(entry), {"max_nodes": fields.whole(1), "max_walltime": _walltime})
        if len(cap) < 2:
            raise InputError('each needs both fields, like { max_nodes = 91, max_walltime = "2h" }')
        caps.append(Cap(cap["max_nodes"], cap["max_walltime"]))
    return sorted(caps, key=lambda cap: (cap.max_nodes, cap.max_time))


# A default is written into directives and XML unquoted, so it can hold nothing that either would act on.
_DEFAULTS = {
    **dict.fromkeys(("queue", "account"), _matching(r"\w[\w.@/+-]*", "a name of letters, digits and _.@/+-")),
    "nodes": _matching(r"[1-9]\d{0,8}(:[\w.=-]+)*", 'a number of nodes, like 1 or "1:ppn=16"'),
    "walltime": _walltime,
}
_SCOPE: dict[str, fields.Check] = {
    "require": _required,
    "defaults": fields.table,
    "min_nodes": fields.whole(1),
    "max_nodes": fields.whole(1),
    "max_walltime": _walltime,
    "limits": _caps,
}
_TOP: dict[str, fields.Check] = {
    "submit_with": choice("qsub", "msub"),
    "output_format": _matching(
        r"[^%\0-\x08\x0b-\x1f]*(%s[^%\0-\x08\x0b-\x1f]*)?", "text whose only % is one %s, for the job id"
    ),
    **dict.fromkeys((*_KINDS, "launcher"), fields.table),
}
_LAUNCHER: dict[str, fields.Check] = {
    "paused": fields.switch,
    "reason": fields.filled,
    "min_poll": fields.duration,
    **{name: CHECKS[name] for name in (*CEILINGS, "mode", "yield")},
}


class _File:
    def __init__(self, path: str) -> None:
        self._document = Toml(path)

    def _error(self, keys: tuple[str, ...], message: object) -> InputError:
        line = functools.reduce(lambda start, key: self._document.line_of(key, start), keys, 1)
        return at(self._document.path, line, message)

    def _checked(self, keys: tuple[str, ...], table: Any, checks: Mapping[str, fields.Check]) -> dict[str, Any]:
        try:
            return fields.check_fields(table, checks, "rule")
        except FieldError as error:
            key, message = error.field, str(error)
            if key not in checks and key in ("require", "submit_with", "output_format"):
                message = f"`{key}` is out of place: put it above the first line in [brackets]"
            elif key not in checks and len(keys) == 2 and isinstance(table[key], dict):
                message += f', or if the dot is part of the name, write [{keys[0]}."{keys[1]}.{key}"]'
            raise self._error((*keys, key), message) from None

    def _scope(self, keys: tuple[str, ...], checked: dict[str, Any]) -> Scope:
        defaults = self._checked((*keys, "defaults"), checked.pop("defaults", {}), _DEFAULTS)
        scope = Scope(**checked, defaults=defaults)
        if scope.max_nodes and scope.min_nodes > scope.max_nodes:
            raise self._error((*keys, "min_nodes"), "`min_nodes` is above `max_nodes`: lower it")
        return scope

    def _named(self, kind: str, name: str, table: Any) -> Scope:
        if not isinstance(table, dict):
            raise self._error((kind, name), f"`{name}` is out of place: say whose rule it is, as in [{kind}.NAME]")
        if not re.fullmatch(r"[^\s*?,]+", name) or (kind == "queue" and "@" in name):
            raise self._error((kind, name), f"{name!r} would match no job: give one {kind}'s exact name")
        whom = f"{'in' if kind == 'queue' else 'for'} {kind} {name}"
        return self._scope((kind, name), self._checked((kind, name), table, _SCOPE) | {"whom": whom})

    def rules(self) -> Rules:
        top = self._checked((), self._document.data, _SCOPE | _TOP)
        launcher = self._checked(("launcher",), top.pop("launcher", {}), _LAUNCHER)
        if launcher.get("yield") and launcher.get("mode") == "queue":
            raise self._error(("launcher", "yield"), 'only backfill pilots yield: remove `yield` or mode = "queue"')
        named = {
            kind: {name: self._named(kind, name, table) for name, table in top.pop(kind, {}).items()} for kind in _KINDS
        }
        everyone = self._scope((), {key: top.pop(key) for key in _SCOPE if key in top})
        return Rules(self._document.path, everyone, named, launcher, **top)


def load_rules(path: str) -> Rules:
    return _File(path).rules()
