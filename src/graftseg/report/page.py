"""Rendering the templates. Every value is escaped, and a content security policy admits only the page's own code."""

import base64
import hashlib
from importlib.metadata import version
from importlib.resources import files
from statistics import median

import jinja2

from graftseg.metrics.evaluation import mean_of
from graftseg.rendering.colours import legend_colour
from graftseg.report import charts
from graftseg.report.content import ESTIMATES, ReportContent
from graftseg.report.viewer_data import format_number, viewer_data
from graftseg.store.folder import Snapshot
from graftseg.store.summary import summarise


def render(model: Snapshot, content: ReportContent) -> str:
    """Return the whole page as HTML."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("graftseg.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": format_number, "mean": mean_of, "median": median, "colour": legend_colour}
    templates.filters |= {"strip_plot": charts.strip_plot, "distance_position": charts.distance_position}
    templates.globals |= {"curve_through": charts.Curve.through, "ESTIMATES": ESTIMATES}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    style, script = (_asset(name) for name in ("page.css", "viewer.js"))
    policy = f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src {_digest(style)}"
    summary = summarise(model)
    return templates.get_template("page.html").render(
        title=model.folder.resolve().name,
        release=version("graftseg"),
        policy=f"{policy}; script-src {_digest(script)}" if content.sets else policy,
        style=style,
        script=script,
        families=summary["families"],
        experts=model.experts,
        sizes={expert["name"]: expert["bytes"] for expert in summary["experts"]},
        sets=content.sets,
        alignments=content.alignments,
        cases=[viewer_data(each) for each in content.sets],
    )


def _asset(name: str) -> str:
    return (files("graftseg.report") / "templates" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
