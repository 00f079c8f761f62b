"""Job script templates: the built-in ones, a plug-in's, and a site's own, which may extend them."""

import subprocess
import traceback
from collections.abc import Iterator, Mapping
from importlib.resources import files

import jinja2
import jinja2.meta
from jinja2.nodes import Block

from gapfit.launcher.batch import systems
from gapfit.launcher.batch.base import RefusedError
from gapfit.payload.errors import InputError, suggest
from gapfit.payload.text import at, read_lines

BASE = "base.sh.j2"


class TemplateError(RefusedError, InputError):
    """Bad input, and also the certainty that nothing was submitted."""


def _environment(system: str, site: str | None) -> jinja2.Environment:
    def load(name: str) -> tuple[str, str, None] | None:
        return ("".join(read_lines(name)), name, None) if name == site else None

    folders = [str(files("gapfit.templates")), *systems.plug_in_folders(system)]
    loader = jinja2.ChoiceLoader([jinja2.FunctionLoader(load), jinja2.FileSystemLoader(folders)])
    return jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)


def _lineage(templates: jinja2.Environment, name: str) -> Iterator[jinja2.nodes.Template]:
    """A template, and all that it extends."""
    assert templates.loader
    yield (tree := templates.parse(templates.loader.get_source(templates, name)[0]))
    for parent in filter(None, jinja2.meta.find_referenced_templates(tree)):
        if parent != name:
            yield from _lineage(templates, parent)


def _check_names(templates: jinja2.Environment, system: str, site: str) -> None:
    """Jinja itself passes over a misspelt block or variable in silence."""
    own, *parents = _lineage(templates, site)
    built_in = _lineage(templates, str(templates.select_template([f"{system}.sh.j2", BASE]).name))
    known = sorted({name for tree in built_in for name in jinja2.meta.find_undeclared_variables(tree)} - {"super"})
    known += [name for name in ("bundled", "log") if name not in known]
    unknown = jinja2.meta.find_undeclared_variables(own) - {"super", *known}
    for node in own.find_all(jinja2.nodes.Name):
        if node.name in unknown:
            raise at(site, node.lineno, f"there is no variable `{node.name}`: {suggest(node.name, known)}")
    blocks = dict.fromkeys(block.name for tree in parents for block in tree.find_all(Block))
    for top in own.body if own.find(jinja2.nodes.Extends) else ():
        if isinstance(top, Block) and top.name not in blocks:
            raise at(site, top.lineno, f"there is no block `{top.name}`: {suggest(top.name, blocks)}")
        for text in top.find_all(jinja2.nodes.TemplateData) if isinstance(top, jinja2.nodes.Output) else ():
            if words := text.data.lstrip():
                line = text.lineno + text.data[: -len(words)].count("\n")
                raise at(site, line, f"this line is in no block: move it into one of {', '.join(blocks)}")


def _check_script(script: str, system: str, site: str, pilot: str) -> None:
    if pilot not in script or not script.startswith("#!"):
        fault = "does not start with #!" if pilot in script else "never starts the pilot"
        raise at(site, 1, f'this job script {fault}: begin the file with {{% extends "{system}.sh.j2" %}}')
    parsed = subprocess.run(["bash", "-n"], input=script, capture_output=True, errors="surrogateescape")
    if parsed.returncode:
        raise InputError(f"{site}: the job script that it makes is not valid: {' '.join(parsed.stderr.split())}")


def _render_site(templates: jinja2.Environment, system: str, site: str, values: Mapping[str, object]) -> str:
    try:
        _check_names(templates, system, site)
        script = templates.get_template(site).render(values).lstrip()
    except jinja2.TemplateSyntaxError as error:
        cure = "put bash such as ${#list} between {% raw %} and {% endraw %}"
        raise at(site, error.lineno, f"not a valid Jinja template: {str(error.message).rstrip('.')} ({cure})") from None
    except jinja2.TemplateNotFound as error:
        raise at(site, 1, f'there is no template {error.name!r}: extend "{system}.sh.j2"') from None
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError, RecursionError) as error:
        lines = [frame.lineno or 1 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == site]
        raise at(site, lines[-1] if lines else 1, f"cannot fill in the template: {error}") from None
    _check_script(script, system, site, str(values["pilot"]))
    return script


def render(system: str, site: str | None, values: Mapping[str, object]) -> str:
    templates = _environment(system, site)
    if site is None:
        return templates.select_template([f"{system}.sh.j2", BASE]).render(values)
    try:
        return _render_site(templates, system, site, values)
    except InputError as error:
        raise TemplateError(str(error)) from None
