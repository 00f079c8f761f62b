"""A payload's inputs and outputs: where they are, and the checks on what users write for them."""

import os
import re
from typing import Any
lazy import glob
lazy from urllib.parse import quote, unquote

from msgspec import Struct

from gapfit.payload.errors import InputError, suggest

LOGS = ("stdout", "stderr")
DIGITS = {"adler32": 8, "md5": 32, "sha256": 64}
# For each scheme, the module of gapfit.stagers that serves it. A local path has none.
STAGERS = {
    "": "local",
    **dict.fromkeys(("http", "https", "dav", "davs"), "http"),
    **dict.fromkeys(("root", "roots"), "xrootd"),
    "s3": "s3",
    "rucio": "rucio",
    **dict.fromkeys(("gsiftp", "srm"), "gfal"),
}
GFAL = "gfal+"  # before any scheme, it leaves the transfer to gfal


class Input(Struct, frozen=True, omit_defaults=True):
    url: str  # or an absolute path. A remote folder ends with /
    name: str  # in the sandbox
    checksum: str | None = None  # like "md5:" and lower-case digits


class Output(Struct, frozen=True, omit_defaults=True):
    name: str  # a file, folder or glob in the sandbox
    url: str | None = None  # None: it stays there
    optional: bool = False


def is_glob(name: str) -> bool:
    return not set(name).isdisjoint("*?[")


def matches(folder: str, name: str) -> list[str]:
    """As a shell's glob, which stands for itself if nothing matches it.

    `**/` is any depth of folders, and follows no link, which could lead anywhere.
    """
    above, deep, rest = f"/{name}".partition("/**/")
    if not deep:
        return sorted(glob.glob(name, root_dir=folder) or glob.glob(glob.escape(name), root_dir=folder))
    found = set()
    for top in matches(folder, above[1:]) if above else ["."]:
        for path, folders, _ in os.walk(f"{folder}/{top}"):
            folders[:] = [it for it in folders if not it.startswith(".")]
            found |= {os.path.relpath(f"{path}/{it}", folder) for it in matches(path, rest)}
    return sorted(found)


def scheme_of(url: str) -> str:
    """Empty for a path."""
    found = re.match(r"([a-zA-Z][\w+.-]*)://", url)
    return found[1].lower() if found else ""


def stager_name(url: str) -> str:
    scheme = scheme_of(url)
    if scheme.startswith(GFAL):
        return "gfal"
    if scheme not in STAGERS:
        raise InputError(f"{scheme}:// addresses are not supported: {suggest(scheme, filter(None, STAGERS))}")
    return STAGERS[scheme]


def _split(url: str) -> tuple[str, str]:
    """Before and from its query. In a path or an object's name `?` is a letter, and SRM has its path behind one."""
    whole = scheme_of(url).removeprefix(GFAL) in ("", "s3", "rucio", "gsiftp", "srm")
    head, mark, query = (url, "", "") if whole else url.partition("?")
    return head, mark + query


def _is_web(url: str) -> bool:
    return STAGERS.get(scheme_of(url).removeprefix(GFAL)) == "http"


def is_folder(url: str) -> bool:
    return _split(url)[0].endswith("/")


def below(folder: str, name: str) -> str:
    """The URL of `name`, a relative path as a file system has it, in a folder."""
    head, query = _split(folder)
    return f"{head.removesuffix('/')}/{quote(os.fsencode(name)) if _is_web(folder) else name}{query}"


def parent_and_name(url: str) -> tuple[str, str]:
    """The reverse of `below`."""
    head, query = _split(url)
    folder, _, name = head.removesuffix("/").rpartition("/")
    return f"{folder}/{query}", unquote(name, errors="surrogateescape") if _is_web(url) else name


def masked(text: str) -> str:
    """With the passwords and queries of its URLs left out, since signatures and tokens travel there."""
    return re.sub(r"(://[^\n?]*\?)[^\s'\"]*[^\s'\":,.)]", r"\1***", re.sub(r"://[^\s/]*@", "://***@", text))


def target_of(output: Output) -> str | None:
    """What it will write, spelt in one way. None if it writes nothing, or only running it can tell."""
    if not output.url or is_glob(output.name):
        return None
    return canonical(below(output.url, os.path.basename(output.name)) if is_folder(output.url) else output.url)


def canonical(url: str) -> str:
    if url.startswith("/"):
        return url
    head, query = _split(url)
    scheme, _, rest = head.removeprefix(GFAL).partition("://")
    host, _, path = rest.partition("/")
    scheme, host = scheme.replace("dav", "http"), host.rpartition("@")[2]
    if _is_web(url):
        host, path = host.lower().removesuffix(":443" if scheme == "https" else ":80"), unquote(path)
    return f"{scheme}://{host}{os.path.normpath('/' + path.lstrip('/'))}{query}"


def sandbox_name(text: str) -> str:
    name = os.path.normpath(text)
    if name == "." or name.split("/")[0] in ("", "..") or "\0" in name:
        raise InputError(f"{text!r} is not inside the sandbox: use a relative name without `..`")
    return name


def checksum(text: str) -> str:
    kind, _, digits = "".join(text.lower().split()).partition(":")
    if kind not in DIGITS:
        raise InputError(f"{text!r} does not start with its kind: write adler32:HEX, md5:HEX or sha256:HEX")
    if kind == "adler32" and digits:
        digits = digits.zfill(8)  # many programs drop its leading zeros
    if not re.fullmatch(f"[0-9a-f]{{{DIGITS[kind]}}}", digits):
        raise InputError(f"{text!r} is not a whole checksum: {kind} has {DIGITS[kind]} hexadecimal digits")
    return f"{kind}:{digits}"


def _path_of(url: str) -> str:
    path = unquote(url[len("file://") :].removeprefix("localhost"))
    if not path.startswith("/") or "\0" in path:
        raise InputError(f"{url} names no path on this host: write file:///PATH, or the path alone")
    return path


def location(text: str, folder: str) -> str:
    """A URL, or an absolute path which keeps a final slash. A relative one starts from `folder`."""
    if (scheme := scheme_of(text.strip())) in ("", "file"):
        path = _path_of(text.strip()) if scheme else text
        return os.path.abspath(os.path.join(folder, os.path.expanduser(path))) + "/" * path.endswith("/")
    url = scheme + text.strip()[len(scheme) :]
    stager_name(url)
    if not (host := re.split("[/?]", url.partition("://")[2])[0]):
        raise InputError(f"{masked(url)} names no host")
    if "@" in host and _is_web(url):
        raise InputError(f"{masked(url)} holds a user or password: set a token or a proxy under [credentials] instead")
    if re.search(r"[\x00-\x1f]", url):
        raise InputError(f"{masked(url)!r} holds a line break or another control character")
    if "#" in url and _is_web(url):
        raise InputError(f"a server never sees what follows the # in {masked(url)}: leave that out, or write %23")
    return url


def make_input(fields: dict[str, Any]) -> Input:
    if "url" not in fields:
        raise InputError("each input needs a `url`: the path or address to copy from")
    url = fields["url"]
    if "checksum" in fields and (is_folder(url) or os.path.isdir(url)):
        raise InputError(f"{masked(url)} is a folder, and only a file can have a `checksum`")
    if not scheme_of(url):
        url = os.path.normpath(url)
        if "*" in os.path.basename(url) and not os.path.lexists(url):
            raise InputError(f"{url} is a pattern, and inputs cannot be: name each file, or their folder")
    name = parent_and_name(url)[1]
    if scheme_of(url) == "rucio":
        name = name.rpartition(":")[2]
    return Input(url, fields.get("name") or sandbox_name(name), fields.get("checksum"))


def make_output(fields: dict[str, Any]) -> Output:
    if "name" not in fields:
        raise InputError("each output needs a `name`: the file, folder or glob in the sandbox")
    output = Output(**fields)
    if output.url and is_glob(output.name) and not is_folder(output.url):
        raise InputError(f"{output.name!r} can match many files, so its `url` must be a folder: end it with /")
    return output


def refuse_repeats(inputs: list[Input]) -> list[Input]:
    taken = set(LOGS)
    for item in inputs:
        if item.name in taken or item.name.partition("/")[0] in LOGS:
            raise InputError(f"the name {item.name!r} is taken in the sandbox: give one input another `name`")
        taken.add(item.name)
    return inputs
