"""The filter for Moab's msub: job XML in, job XML out.

msub writes each option twice: as an element, by which Moab schedules, and as a directive in `SubmitString`, which
goes on to the resource manager. So elements override directives, and a default is added in both forms.
Additions are spliced into the bytes that came, since writing the tree out again would change the rest.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder, tostring

from defusedxml.common import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser, ParseError

from gapfit.launcher.rules import qsub
from gapfit.launcher.rules.judge import admit
from gapfit.launcher.rules.model import Refusal, Rules

_REQUESTS = ("Request", "Requested")
_TAGS = {"account": "ProjectId", "name": "JobName", "queue": "Queue", "walltime": "WallDuration", "nodes": "NodeCount"}
_NAMES = {tag.lower(): name for name, known in _TAGS.items() for tag in (name, known)} | {
    **dict.fromkeys(("wallclockduration", "reqawduration"), "walltime"),
    **dict.fromkeys(("class", "queuename"), "queue"),
    "project": "account",
}
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_READABLE = bytes.maketrans(_CONTROLS, b"?" * len(_CONTROLS))  # an exported variable may hold what XML forbids
_START_TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_FIRST_LINE = re.compile(rb"(?:<!\[CDATA\[)?(?:\\START)?(?:((?:#|\\23)(?:!|\\21).*?)(?:(\\0[aA]|\n)|(?=\]\]>|\Z)))?")


class _Document(TreeBuilder):
    """The tree, and where in the bytes each element's content lies."""

    def __init__(self, xml: bytes) -> None:
        super().__init__()
        self.xml = xml
        self._starts: dict[Element, int] = {}
        self._ends: dict[Element, int] = {}
        self._additions: list[tuple[int, int, bytes]] = []
        # As Latin-1, any bytes can be read.
        parser = DefusedXMLParser(target=self, encoding="iso-8859-1", forbid_dtd=True)
        self._expat = parser.parser
        try:
            parser.feed(xml.translate(_READABLE))
            self.root: Element = parser.close()
        except (ParseError, DefusedXmlException) as error:
            raise Refusal(f"its XML cannot be read ({error}): please tell the site") from None

    def start(self, tag: Any, attrs: Any) -> Element:
        element = super().start(tag, attrs)
        found = _START_TAG.match(self.xml, self._expat.CurrentByteIndex)
        assert found
        self._starts[element] = found.end()
        return element

    def end(self, tag: Any) -> Element:
        element = super().end(tag)
        self._ends[element] = self._expat.CurrentByteIndex
        return element

    def content(self, element: Element) -> bytes:
        return self.xml[self._starts[element] : self._ends[element]]

    def add(self, element: Element, text: bytes, offset: int | None = None) -> None:
        """Once for each element: at `offset` in its content, else at the end of it."""
        start = self._starts[element]
        if self.xml.endswith(b"/>", 0, start):
            self._additions.append((start - 2, start, b">%b</%b>" % (text, element.tag.encode())))
        else:
            place = self._ends[element] if offset is None else start + offset
            self._additions.append((place, place, text))

    def result(self) -> bytes:
        xml = self.xml
        for start, end, text in sorted(self._additions, reverse=True):
            xml = xml[:start] + text + xml[end:]
        return xml


def apply(rules: Rules, xml: bytes, arguments: Sequence[str], warn: Callable[[str], None]) -> bytes:
    """`arguments` are not read: msub has already put its own into the XML."""
    document = _Document(xml)
    if (root := document.root).tag.lower() != "job":
        raise Refusal(f"its XML is {root.tag!r} and not a job: please tell the site")
    added = admit(rules, _job(root), "msub")
    submit = root.find("SubmitString")
    if added and submit is not None and not _is_command(_unpacked(submit)):
        _add_directives(document, submit, added)
    values = dict(added)
    if "walltime" in added:
        values["walltime"] = str(qsub.seconds(added["walltime"]))
    if "nodes" in added:
        values["nodes"] = str(qsub.count(added["nodes"]))
    last = _element("ProjectId", values.pop("account")) if "account" in values else b""
    if requested := b"".join(_element(_TAGS[name], value) for name, value in values.items()):
        if (request := next((child for child in root if child.tag in _REQUESTS), None)) is not None:
            document.add(request, requested)
        else:
            last += b"<Requested>%b</Requested>" % requested
    if rules.output_format and root.find("OutputFormat") is None:
        last += _element("OutputFormat", rules.output_format)
    if last:
        document.add(root, last)
    return document.result()


def _job(root: Element) -> qsub.Job:
    job = qsub.Job()
    for submit in root.findall("SubmitString"):
        if _is_command(script := _unpacked(submit)):
            job.read(qsub.split(os.fsdecode(script)))
        else:
            job.read_script(script, (qsub.PREFIX, b"#MSUB"))
    requests = [element for element in root.iter() if element.tag in _REQUESTS]
    for request in requests:
        if (text := os.fsdecode(_unpacked(request)).strip()).startswith("-"):
            job.read(qsub.split(text))
        elif "=" in text:
            job.read_resources(text)
    stated: dict[str, list[str]] = {}
    for parent in (root, *requests):
        for tag, value in [*parent.items(), *((child.tag, child.text or "") for child in parent)]:
            if value.strip():
                stated.setdefault(_NAMES.get(tag.lower(), tag), []).append(os.fsdecode(_bytes(value)).strip())
    if "Processors" in stated and "nodes" not in stated and "nodes" not in job.options:
        job.unclear.setdefault("nodes", "a count of processors")
    # A request in several parts has a group for each. Unless all have a count, the directive knows better.
    if len(counts := stated.pop("nodes", [])) >= max(len(root.findall("TaskGroup")), 1):
        job.options["nodes"] = "+".join(counts)
    elif root.find("TaskGroup") is not None and "nodes" not in job.options:
        job.unclear.setdefault("nodes", "a task group without a node count")
    for name in _TAGS.keys() & stated.keys():
        if len(set(stated[name])) > 1:
            raise Refusal(f"its XML gives more than one {name}: please give one")
        job.options[name] = stated[name][0]
    return job


def _bytes(text: str) -> bytes:
    return text.encode("iso-8859-1", "replace")


def _unpacked(element: Element) -> bytes:
    packed = _bytes(element.text or "").removeprefix(rb"\START")
    return re.sub(rb"\\([0-9a-fA-F]{2})", lambda found: bytes.fromhex(found[1].decode()), packed)


def _is_command(text: bytes) -> bool:
    """Whether a `SubmitString` is msub's command line, and not a script."""
    return re.fullmatch(rb"((\S*/)?msub |-)[^\n]*", text) is not None


def _add_directives(document: _Document, submit: Element, added: dict[str, str]) -> None:
    content = document.content(submit)
    first = _FIRST_LINE.match(content)
    assert first
    lines = b"\n" * bool(first[1] and not first[2]) + b"".join(line + b"\n" for line in qsub.directives(added))
    if re.search(rb"\\(START|20|0a)", content):
        lines = re.sub(rb"[#\s]", lambda found: b"\\%02x" % ord(found[0]), lines)
    document.add(submit, lines, first.end())


def _element(tag: str, text: str) -> bytes:
    element = Element(tag)
    element.text = text
    return tostring(element, encoding="unicode").encode()
