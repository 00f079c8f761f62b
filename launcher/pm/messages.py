"""XML in and out: a request's elements with their lines, and replies and events of one line each."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from xml.parsers.expat import ErrorString, errors

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser, ParseError

from gapfit.payload.errors import InputError, suggest
from gapfit.payload.fields import Check, check_fields

LARGEST = 1 << 20  # bytes of one request

InputCode = Literal["malformed", "too-large", "unknown-request", "invalid", "bad-range", "forbidden", "duplicate-pgid"]
Code = InputCode | Literal["unknown-host", "not-found", "cannot-start", "timeout", "stopping", "internal"]

# The paper's examples and its schemas differ. Both are read, as the schemas' names.
_SPELLINGS = {
    "get-process-groups": "get-process-group-info",
    "process-group-restriction": "process",
    "hostspec": "host-spec",
    "coprocess": "co-process",
    "val": "value",
}
_CURE = "write UTF-8, with straight quotes and plain spaces, and with &amp; for & and &lt; for <"
_CURES = {
    errors.XML_ERROR_NO_ELEMENTS: "the request is empty, or an element is not closed",
    errors.XML_ERROR_TAG_MISMATCH: "close each element, with /> or with its own end tag",
    errors.XML_ERROR_JUNK_AFTER_DOC_ELEMENT: "send one request at a time",
    errors.XML_ERROR_MISPLACED_XML_PI: "remove all that stands before <?xml, even blank lines",
    errors.XML_ERROR_DUPLICATE_ATTRIBUTE: "give it once",
}
# Markup, what some reader takes for a line's end, and what could drive a terminal.
_MARKUP = re.compile('[&<>"\t\n\r\x7f-\x9f\u2028\u2029]')
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}
_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")  # XML has no way to say these


class Refusal(Exception):
    """What an `error` reply says."""

    def __init__(self, code: Code, message: object, line: int | None = None) -> None:
        super().__init__(str(message))
        self.code, self.line = code, line

    def reply(self) -> str:
        return element("error", {"code": self.code, "line": self.line}, [_escape(self)])


def _escape(value: object) -> str:
    text = _UNWRITABLE.sub(lambda found: ascii(found[0])[1:-1], str(value))
    return _MARKUP.sub(lambda found: _ENTITIES.get(found[0]) or f"&#{ord(found[0])};", text)


def element(tag: str, attributes: Mapping[str, object], children: Iterable[str] = ()) -> str:
    """One line of XML. Attributes that are None are left out."""
    start = tag + "".join(f' {name}="{_escape(value)}"' for name, value in attributes.items() if value is not None)
    return f"<{start}>{content}</{tag}>" if (content := "".join(children)) else f"<{start}/>"


@dataclass
class Node:
    tag: str
    attributes: dict[str, str]
    line: int
    children: list[Node] = field(default_factory=list)
    text: list[str] = field(default_factory=list)

    def refusal(self, message: object, code: Code = "invalid") -> Refusal:
        return Refusal(code, f"`{self.tag}`: {message}", self.line)

    def read(
        self, checks: Mapping[str, Check], required: Iterable[str] = (), holds: Iterable[str] = (), text: bool = False
    ) -> dict[str, Any]:
        """Its checked attributes. Nothing unknown is passed over: a misspelt pattern would match every group."""
        for child in self.children:
            if child.tag not in holds:
                cure = suggest(child.tag, holds) if holds else "it holds no elements"
                raise child.refusal(f"this does not belong in `{self.tag}`: {cure}")
        if not text and (stray := "".join(self.text).strip()):
            raise self.refusal(f"the text {stray[:40]!r} means nothing here: values go in attributes")
        if self.attributes and not checks:
            raise self.refusal(f"it takes no attributes: remove `{next(iter(self.attributes))}`")
        try:
            values = check_fields(self.attributes, checks, "attribute")
        except InputError as error:
            raise self.refusal(error) from None
        for name in required:
            if name not in values:
                raise self.refusal(f'`{name}` is missing: add {name}="..."')
        return values

    def all(self, tag: str) -> list[Node]:
        return [child for child in self.children if child.tag == tag]


class _Builder:
    def __init__(self, line: Callable[[], int]) -> None:
        self.root: Node | None = None  # once it has ended
        self._open: list[Node] = []
        self._line = line

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition("}")[2]
        node = Node(_SPELLINGS.get(tag, tag), {}, self._line())
        for name, value in attributes.items():
            if (known := _SPELLINGS.get(name, name)) in node.attributes:
                raise node.refusal(f"`{known}` is given in two spellings: remove one")
            if not name.startswith("{"):  # such as xsi:schemaLocation
                node.attributes[known] = value
        if self._open:
            self._open[-1].children.append(node)
        self._open.append(node)

    def data(self, text: str) -> None:
        self._open[-1].text.append(text)

    def end(self, _: str) -> None:
        node = self._open.pop()
        if not self._open:
            self.root = node


class Reader:
    """One request, which is complete when its root element is, so that a client need not mark its end."""

    def __init__(self) -> None:
        self._data = b""

    def feed(self, data: bytes) -> Node | None:
        """Empty data is the end of the input."""
        self._data += data
        if len(self._data) > LARGEST:
            raise Refusal("too-large", f"a request may have at most {LARGEST} bytes: put long data in a file")
        # From the start each time: Expat holds a short later piece back, and not every Python can tell it not to.
        builder = _Builder(lambda: parser.parser.CurrentLineNumber)
        parser: Any = DefusedXMLParser(target=builder, forbid_dtd=True)
        try:
            parser.feed(self._data)
            if not data:
                parser.close()
        except DefusedXmlException:
            line = parser.parser.CurrentLineNumber
            raise Refusal("malformed", "a DOCTYPE and entities are not accepted: remove them", line) from None
        except ParseError as error:
            line, column = error.position
            cause = ErrorString(error.code)
            raise Refusal("malformed", f"{cause} at column {column + 1}: {_CURES.get(cause, _CURE)}", line) from None
        except (LookupError, ValueError) as error:
            raise Refusal("malformed", f"{error}: save it as UTF-8", 1) from None
        return builder.root
