"""The cure for a missing extra."""

import sys
lazy import json
lazy import shlex
lazy from importlib.metadata import distributions
lazy from urllib.parse import unquote, urlsplit


def how_to_install(extra: str) -> str:
    """gapfit is not on PyPI, so this names the place that it was installed from, which pip records (PEP 610)."""
    records = filter(None, (found.read_text("direct_url.json") for found in distributions(name="gapfit")))
    origin = json.loads(next(records, '{"url": "file:///path/to/gapfit"}'))
    url, editable = origin["url"], origin.get("dir_info", {}).get("editable", False)
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    wanted = f"{unquote(urlsplit(url).path)}[{extra}]" if url.startswith("file:") else f"gapfit[{extra}] @ {url}"
    return f"install it with: {shlex.join([sys.executable, '-m', 'pip', 'install', *['-e'] * editable, wanted])}"
