"""A report as one page that needs nothing else: no script, font or picture."""

import jinja2

from gapfit import __version__
from gapfit.launcher.report import chart, wording
from gapfit.payload.units import format_duration
from gapfit.workspace.report import Report


def render(report: Report, name: str) -> str:
    """`name` is that of its workspace or log."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gapfit.launcher.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html.j2").render(
        report=report,
        run=report.simulation,
        name=name,
        words=wording,
        duration=format_duration,
        chart=chart.draw(report),
        width=chart.WIDTH,
        height=chart.HEIGHT,
        version=__version__,
    )
