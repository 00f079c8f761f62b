"""What a site allows, and what that comes to for one job."""

import math
import os
import pwd
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from gapfit.launcher.settings import Cap, capped
from gapfit.payload.errors import GapfitError

# What a rule can require, and how qsub spells it.
OPTIONS = {"queue": "-q ", "account": "-A ", "nodes": "-l nodes=", "walltime": "-l walltime=", "name": "-N "}


class Refusal(GapfitError):
    """The job may not be submitted as it stands."""


class Scope(Struct, frozen=True):
    """The rules for all jobs, or for those of one queue, account or user."""

    whom: str = "at this site"
    require: list[str] = []
    defaults: dict[str, Any] = {}
    min_nodes: int = 0
    max_nodes: int | None = None
    max_walltime: float = math.inf
    limits: list[Cap] = []  # narrowest first

    @property
    def counts_nodes(self) -> bool:
        return bool(self.min_nodes or self.max_nodes or self.limits)

    def longest(self, nodes: int) -> float:
        return min(self.max_walltime, capped(self.limits, nodes))


class Rules(Struct, frozen=True):
    path: str
    everyone: Scope
    named: dict[str, dict[str, Scope]]  # by "queue", "account" or "user", then by name
    launcher: dict[str, Any]
    submit_with: str | None = None
    output_format: str | None = None

    def scopes(self, options: Mapping[str, str]) -> list[Scope]:
        """All that hold for a job of the calling user, the most particular first."""
        names = [("user", _user())] if self.named["user"] else []
        names.append(("account", options.get("account", "")))
        # A destination is QUEUE@SERVER, and Slurm takes a list.
        for queue in options.get("queue", "").split(","):
            names.append(("queue", queue.partition("@")[0].strip() or self.everyone.defaults.get("queue", "")))
        return [*(self.named[kind][name] for kind, name in names if name in self.named[kind]), self.everyone]

    def default(self, name: str, options: Mapping[str, str]) -> Any:
        return next((scope.defaults[name] for scope in self.scopes(options) if name in scope.defaults), None)


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise Refusal(f"user id {os.getuid()} has no name here, so its limits are unknown: tell the site") from None
