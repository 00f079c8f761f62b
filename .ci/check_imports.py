"""Hold the source to the import rules in docs/architecture.md."""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BASE = {"payload", "stagers", "pilot", "workspace"}
MAY_IMPORT = {
    "payload": set(),
    "stagers": {"payload"},
    "pilot": {"payload"},
    "workspace": {"payload"},
    "launcher": BASE,
    "cli": BASE | {"launcher"},
    "api": BASE | {"launcher", "cli"},
}
# These folders load on compute nodes.
LIBRARIES = dict.fromkeys(("payload", "pilot"), sys.stdlib_module_names | {"mpi4py", "msgspec", "psutil"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names)


def allowed(folder, name):
    top, _, rest = name.partition(".")
    if top == "gapfit":
        return rest.partition(".")[0] in {folder, "__version__", *MAY_IMPORT[folder]}
    return bool(top) and top in LIBRARIES.get(folder, {top})


def main():
    faults = [
        f"{path.relative_to(ROOT)}:{line}: {folder}/ may not import {name}"
        for folder in MAY_IMPORT
        for path in sorted((ROOT / folder).rglob("*.py"))
        for line, name in imports(path)
        if not allowed(folder, name)
    ]
    print("\n".join(faults) or "The import rules hold.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
