"""Settings that name what a scheduler does not have, in the same words for each."""

from collections.abc import Collection

from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError, suggest


def known_queue(name: str | None, known: Collection[str], scheduler: str, noun: str = "queue") -> str:
    """`name` is the one that the settings ask for, else the scheduler's default."""
    if name is None:
        raise FieldError("system", f"{scheduler} has no default {noun}: set `queue` to one of {', '.join(known)}")
    if name not in known:
        raise FieldError("queue", f"{scheduler} has no {noun} {name!r}: {suggest(name, known)}")
    return name


def no_node(settings: Settings, where: str, command: str) -> FieldError:
    asks = [name for name in ("cores", "memory", "gpus", "submit_args") if getattr(settings, name)] or ["queue"]
    what = " and ".join(f"`{name}`" for name in asks)
    return FieldError(asks[0], f"no node of {where} satisfies {what}: `{command}` shows what they have")
