"""Forms of output that several schedulers share: XML, clock times and host files."""

import math
import re
from collections import Counter
from typing import cast
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring

from gapfit.launcher.batch.base import BatchError

# Schedulers pass on what users put in names and variables. One such job must not hide all the others.
_ILLEGAL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&(?!(?:amp|lt|gt|quot|apos);)")


def document(output: str, root: str, command: str) -> Element:
    """The element of this name, without a site's notices around it. Anything less is never an empty answer."""
    if not (found := re.search(rf"<{root}\b(?:[^>]*/>|.*</{root}>)", output, re.DOTALL)):
        raise BatchError(f"{command} gave no whole <{root}> document: {' '.join(output[-200:].split())}")
    try:
        return cast(Element, fromstring(_ILLEGAL.sub("?", found[0])))
    except ParseError as error:
        raise BatchError(f"{command} gave broken XML: {error}") from None


def parse_seconds(text: str) -> float:
    """[[[D:]H:]M:]S, in which a part may be empty. Nothing, or INFINITY, is no limit."""
    if text.upper() in ("", "INFINITY"):
        return math.inf
    return sum(float(part or 0) * unit for part, unit in zip(text.split(":")[::-1], (1, 60, 3600, 86400), strict=False))


def granted(hostfile: str) -> list[int]:
    """A job's cores on each host. A line has a host and its cores, one if not given. Hosts may be repeated."""
    cores = Counter[str]()
    for host, count in re.findall(r"^(\S+)(?: +(\d+))?", hostfile, re.MULTILINE):
        cores[host] += int(count or 1)
    return list(cores.values())
