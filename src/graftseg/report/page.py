"""Filling the templates. Every value is escaped, and the page's policy lets it run and load nothing but its own."""

import base64
import hashlib
from importlib.metadata import version
from importlib.resources import files
from statistics import median

import jinja2

from graftseg.metrics.evaluation import mean_of
from graftseg.rendering.colours import legend_colour
from graftseg.report import charts
from graftseg.report.findings import Findings
from graftseg.report.viewer import figure, viewer_data
from graftseg.store.folder import Snapshot
from graftseg.store.summary import summarise


def render(model: Snapshot, findings: Findings) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("graftseg.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "mean": mean_of, "median": median, "colour": legend_colour}
    templates.filters |= {"strip": charts.strip, "distance_place": charts.distance_place}
    templates.globals["curve_through"] = charts.Curve.through
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    style, script = (_asset(name) for name in ("page.css", "viewer.js"))
    policy = f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src {_digest(style)}"
    summary = summarise(model)
    return templates.get_template("page.html").render(
        title=model.folder.resolve().name,
        release=version("graftseg"),
        policy=f"{policy}; script-src {_digest(script)}" if findings.sets else policy,
        style=style,
        script=script,
        families=summary["families"],
        experts=model.experts,
        sizes={expert["name"]: expert["bytes"] for expert in summary["experts"]},
        sets=findings.sets,
        alignments=findings.alignments,
        cases=[viewer_data(each) for each in findings.sets],
    )


def _asset(name: str) -> str:
    return (files("graftseg.report") / "templates" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
