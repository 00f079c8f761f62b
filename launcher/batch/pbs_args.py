"""What the settings ask of qsub, and so of a node."""

import getopt
import math
import re

from gapfit.launcher.batch.pbs_nodes import chunks
from gapfit.launcher.settings import Settings
from gapfit.payload.errors import FieldError

_OPTIONS = "a:A:c:C:e:fhIj:J:k:l:m:M:N:o:p:P:q:r:R:S:u:v:VW:Xz"
# A pilot's size, name and log are gapfit's to choose: the budget and the finding of lost pilots depend on them.
_RESERVED = re.compile(r"-[eIjJNoruz]|-l ((min_|max_)?walltime|nodes|nodect|ncpus|mpiprocs)|-W block")


def _refuse(what: str) -> FieldError:
    cure = "shape pilots with `min_nodes`, `max_nodes`, `max_time` and `cores`"
    return FieldError("submit_args", f"`submit_args` cannot hold {what}, which gapfit decides: {cure}")


def _options(words: list[str]) -> list[tuple[str, str]]:
    """Each resource of a list after -l becomes an option of its own."""
    try:
        options, rest = getopt.getopt(words, _OPTIONS)
    except getopt.GetoptError as error:
        raise FieldError("submit_args", f"`submit_args` are not qsub's: {error}") from None
    if rest:
        cure = 'write options like ["-l", "select=model=fast"]'
        raise FieldError("submit_args", f"qsub would take {rest[0]!r} in `submit_args` for the job script: {cure}")
    item = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")
    return [(flag, part) for flag, value in options for part in (item.findall(value) if flag == "-l" else [value])]


class Wishes:
    """qsub takes one `select` and one `place`, so the user's are merged into ours."""

    def __init__(self, settings: Settings) -> None:
        self.queue = settings.queue
        self.chunk = {"ncpus": str(settings.cores or 1)}
        self.place = ["scatter"] if settings.cores else ["scatter", "exclhost"]
        self.words: list[str] = []
        if settings.memory:
            self.chunk |= {"mem": f"{math.ceil(settings.memory / 2**20)}mb"}
        if settings.gpus:
            self.chunk |= {"ngpus": str(settings.gpus)}
        for flag, value in _options(settings.submit_args):
            name, _, rest = value.strip().partition("=")
            if _RESERVED.fullmatch(option := f"{flag} {name}" if flag in ("-l", "-W") else flag):
                raise _refuse(option)
            if option == "-q":
                self.queue = value
            elif option == "-l select":
                self._select(rest)
            elif option == "-l place":
                self._place(rest)
            else:
                self.words += [flag, value] if f"{flag[1]}:" in _OPTIONS else [flag]

    def _select(self, text: str) -> None:
        for count, chunk in (parts := chunks(text)):
            if count > 1 or len(parts) > 1 or chunk.keys() & {"ncpus", "mpiprocs"}:
                raise _refuse("a number of chunks, ncpus or mpiprocs in `select`")
            self.chunk = {**self.chunk, **chunk}

    def _place(self, text: str) -> None:
        for word in text.split(":"):
            if word in ("pack", "free", "vscatter"):
                raise _refuse(f"place={word}")
            if word.startswith("group=") or self.place == ["scatter"] != [word]:
                self.place.append(word)

    def resources(self, nodes: int, cores: int) -> list[str]:
        chunk = ":".join(f"{name}={value}" for name, value in {**self.chunk, "ncpus": cores, "mpiprocs": 1}.items())
        return ["-l", f"select={nodes}:{chunk}", "-l", f"place={':'.join(self.place)}"]
