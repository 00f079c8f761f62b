"""Durations, sizes and counts, as people write and read them."""

import re

from gapfit.payload.errors import InputError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TERM = r"(\d{1,9}(?:\.\d+)?) *(d(?:ays?)?|h(?:ours?)?|m(?:in(?:utes?)?)?|s(?:ec(?:onds?)?)?) *"
_CLOCK = r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)"


def parse_duration(value: object) -> float:
    """Seconds. A bare number or `1:30` is refused, since schedulers disagree on its unit."""
    text = str(value).strip().lower()
    if clock := re.fullmatch(_CLOCK, text):
        return float(sum(int(part or 0) * unit for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True)))
    if re.fullmatch(f"(?:{_TERM})+", text):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(_TERM, text))
    raise InputError(f'{value!r} is not a duration: write it with a unit, like "90s", "15m", "2h" or "01:30:00"')


def parse_size(value: object) -> int:
    """Bytes. `G` and `GiB` are powers of 1024, as schedulers have it; `GB` is a power of 1000."""
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmgt])(b|ib)?", str(value).strip().lower())
    if not size:
        raise InputError(f'{value!r} is not a size: write it with a unit, like "512MB", "4GiB" or "4G"')
    return int(float(size[1]) * (1000 if size[3] == "b" else 1024) ** ("kmgt".index(size[2]) + 1))


def format_duration(seconds: float) -> str:
    """The two largest units, in a form that `parse_duration` reads."""
    if seconds < 10:
        return f"{round(seconds, 2 if seconds >= 0.1 else 3):g}s"
    left, parts = round(seconds), list[str]()
    for name, unit in _SECONDS.items():
        count, left = divmod(left, unit)
        if count or parts:
            parts.append(f"{count}{name}" if count else "")
    return "".join(parts[:2])


def format_size(size: int) -> str:
    """Three digits or so, in a form that `parse_size` reads."""
    base, suffix = (1000, "B") if size % 1000 == 0 and size % 2**20 else (1024, "iB")
    power = next((power for power in (4, 3, 2) if size >= base**power), 1)
    return f"{round(size / base**power, 2):g}{'KMGT'[power - 1]}{suffix}"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
