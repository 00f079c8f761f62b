"""Arguments that several commands take."""

import os
from typing import Annotated

from typer import Argument, Option

from gapfit.payload.errors import InputError, suggest
from gapfit.payload.states import State
from gapfit.workspace.requests import Selection

DEFAULT_DIR = ".gapfit"

Dir = Annotated[str, Option("--dir", envvar="GAPFIT_DIR", metavar="DIR", help="The workspace.")]
Config = Annotated[str | None, Option("--config", metavar="FILE", help="The settings; by default gapfit.toml.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Targets = Annotated[list[str] | None, Argument(help="Payload ids or names, or campaigns.", show_default=False)]
Target = Annotated[str, Argument(help="A payload's id or name.")]
Campaign = Annotated[str | None, Option("--campaign", metavar="NAME", help="Only in this campaign.")]
States = Annotated[list[str] | None, Option("--state", metavar="STATE", help="Only in this state. Repeatable.")]
Time = Annotated[str | None, Option("--time", metavar="DURATION", help="Expected run time, like 15m.")]
Timeout = Annotated[str | None, Option("--timeout", metavar="DURATION", help="Kill a payload after this long.")]
Cores = Annotated[int | None, Option("--cores", metavar="N", help="Cores for each rank of a payload.")]
Memory = Annotated[str | None, Option("--memory", metavar="SIZE", help="Memory for each rank, like 4GiB.")]


def _campaign_key(word: str) -> str:
    """A campaign can be given by a path to its file."""
    return os.path.realpath(word) if "/" in word and os.path.isfile(word) else word


def selection(targets: list[str] | None, campaign: str | None, states: list[str] | None = None) -> Selection:
    words = [word.strip().lower() for given in states or () for word in given.split(",")]
    for word in words:
        if word not in list(State):
            raise InputError(f"there is no state {word!r}: {suggest(word, State)}")
    chosen = [_campaign_key(target) for target in targets or ()]
    return Selection(chosen, campaign and _campaign_key(campaign), [State(word) for word in words])


def given(**flags: object) -> dict[str, object]:
    return {name: value for name, value in flags.items() if value not in (None, [], {})}
