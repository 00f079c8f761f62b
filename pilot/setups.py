"""A payload's `setup`: shell lines that run once on a node, and whose exports its commands then start with."""

import shlex

from gapfit.pilot.libc import Env

TIME_LIMIT = 1800.0

# `module` and `conda activate` are shell functions that only a login or interactive shell has. A login shell would
# also reset the submitter's PATH, so they are loaded on first use instead. The trap is `set -e` for the user's own
# lines only: the site scripts that they source often have commands that fail harmlessly.
_SCRIPT = """\
declare -F module >/dev/null || module() {{
    unset -f module
    local file
    for file in "$MODULESHOME/init/bash" /etc/profile.d/{{lmod,z00_lmod,modules}}.sh; do
        [[ -r $file ]] && {{ source "$file"; break; }}
    done
    module "$@"
}}
conda() {{
    unset -f conda
    eval "$("${{CONDA_EXE:-conda}}" shell.bash hook)" && conda "$@"
}}
gapfit_depth=${{#BASH_SOURCE[@]}}
trap 'gapfit_status=$?; ((${{#BASH_SOURCE[@]}} > gapfit_depth)) || exit $gapfit_status' ERR
eval {setup}
trap - ERR
"""


def setup_script(setup: str) -> str:
    """Bash code that runs these lines, and exits if one fails."""
    return _SCRIPT.format(setup=shlex.quote(setup + "\ntrue"))


def setup_command(setup: str, folder: str) -> list[str]:
    return ["bash", "--norc", "-c", f"{setup_script(setup)}/usr/bin/env -0 >{shlex.quote(folder)}/env"]


def read_exports(folder: str) -> Env:
    with open(f"{folder}/env", "rb") as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in entries if name}
