"""Put table cells into shell code so that they stay text.

The scanner follows bash's quoting far enough to know which quotes surround each `{column}`. The cell then goes
in single quotes of its own. Where bash would read the result a second time, or the scanner could lose its
place, the placeholder is refused.
"""

import re
from collections.abc import Container, Iterator

from gapfit.payload.errors import InputError

PLACEHOLDER = r"(?<!\$)\{(?P<column>[^{}\n]+)\}"

# For each context: what ends it, and how a cell is put into it. Closing the surrounding quotes first also keeps
# the cell from joining a `$name` before it.
_CLOSER = {"": "", "(": ")", "$(": ")", "'": "'", "$'": "'", '"': '"', "`": "`", "${": "}", "((": "))", "$[": "]"}
_FORMAT = {"": "'%s'", "(": "'%s'", "$(": "'%s'", "'": "%s", "$'": "''%s'$'", '"': "\"'%s'\""}
_REFUSED = {"`": "backticks", "${": "${...}", "((": "arithmetic", "$[": "arithmetic"}

_EXPANSION = r"\$\(\(|\$\(|\$\{|\$\[|`"
_CODE = rf"""{_EXPANSION}|\$'|['"]|\(\(|\(|(?<![^\s;&|()])#|<<<|<<|\n|\bcase\b"""
_OPENERS = {
    **dict.fromkeys(("", "(", "$("), _CODE),
    **dict.fromkeys(("'", "$'", "`"), "(?!)"),
    **dict.fromkeys(("((", "$["), rf"{_EXPANSION}|['\"]|\("),
    '"': _EXPANSION,
    "${": rf"{_EXPANSION}|['\"]",
}
_WORD = r"""(?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()])+"""
_HEREDOC = re.compile(rf"<<(-?)[ \t]*({_WORD})")
# Here bash evaluates even quoted text.
_EVALUATED = {
    "arithmetic": re.compile(
        r"\[\[\s(?:(?!\s\]\]).)*(?<=\s)-(?:eq|ne|lt|le|gt|ge|v)\s.*?\s\]\]"  # numeric tests
        r"|\[[^\]\n]*\]\+?="  # subscripts in assignments
        r"|(?:^|[;&|({\n])\s*(?:let|(?:declare|local|typeset)\s+-\w*i\w*)\s[^;&|\n]*",
        re.DOTALL,
    ),
    "the target of >&": re.compile(rf">&\s*(?:{_WORD})"),
}

Slot = tuple[int, int, str, str]  # start, end, column, and the format for the quoted cell


def quote_inside(cell: str) -> str:
    """The cell, as it must be spelt between single quotes."""
    return cell.replace("'", "'\\''")


def _refusal(column: str, place: str) -> InputError:
    cure = f'set a variable with env = {{ X = "{{{column}}}" }} and use "$X" there'
    if place not in ("backticks", "a here-document"):  # a variable's value would be evaluated too
        cure = f"give it to a command as a plain argument, as in `expr {{{column}}} + 1` or `[ {{{column}}} -gt 1 ]`"
    return InputError(f"{{{column}}} stands in {place}, where a cell could become shell code: {cure}")


def _refuse_any(code: str, columns: Container[str], place: str) -> None:
    for found in re.finditer(PLACEHOLDER, code):
        if found["column"] in columns:
            raise _refusal(found["column"], place)


def _skip_heredocs(code: str, position: int, ends: list[str], columns: Container[str]) -> int:
    while ends:
        end = re.compile(ends.pop(0), re.MULTILINE).search(code, position)
        stop = end.end() if end else len(code)
        _refuse_any(code[position:stop], columns, "a here-document")
        position = stop
    return position


def slots(code: str, columns: Container[str]) -> Iterator[Slot]:
    """Each placeholder of a known column in `code`."""
    for construct, evaluated in _EVALUATED.items():
        for stretch in evaluated.findall(code):
            _refuse_any(stretch, columns, construct)
    stack, position, lost = [""], 0, False
    heredocs: list[str] = []
    while True:
        context = stack[-1]
        escape = "(?!)" if context == "'" else r"\\."
        closer = re.escape(_CLOSER[context]) or "(?!)"
        pattern = rf"{escape}|(?P<close>{closer})|(?P<open>{_OPENERS[context]})|{PLACEHOLDER}"
        if not (token := re.compile(pattern, re.DOTALL).search(code, position)):
            return
        position, opener, column = token.end(), token["open"], token["column"]
        if column and column not in columns:
            position = token.start() + 1  # braces of the shell's or of awk's, which may hold quotes
        elif column:
            if place := next((_REFUSED[outer] for outer in stack if outer in _REFUSED), None):
                raise _refusal(column, place)
            if lost:
                raise _refusal(column, "or after a `case` inside $(...)")
            yield token.start(), position, column, _FORMAT[context]
        elif token["close"]:
            if stack.pop() == "$(" and code.startswith("#", position):
                position += 1  # the word goes on, so this starts no comment
        elif opener == "#":
            position = (code + "\n").index("\n", position)
        elif opener == "<<" and (heredoc := _HEREDOC.match(code, token.start())):
            _refuse_any(heredoc[2], columns, "a here-document")
            word = re.sub(r"""['"\\]""", "", heredoc[2])
            heredocs.append("^" + "\t*" * len(heredoc[1]) + re.escape(word) + "$")
            position = heredoc.end()
        elif opener == "\n":
            position = _skip_heredocs(code, position, heredocs, columns)
        elif opener == "case":
            lost = lost or "$(" in stack  # its patterns end in a lone bracket
        elif opener == "$((":
            stack.append("((")
        elif opener in _CLOSER:
            stack.append(opener)
