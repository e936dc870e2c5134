"""The cases as JSON for the viewer's script, with the numbers in its table already formatted."""

from dataclasses import asdict
from typing import Any

from graftseg.metrics.evaluation import mean_of
from graftseg.rendering.colours import legend_colour
from graftseg.report.content import ESTIMATES, CaseReport, SetReport


def format_number(value: float | None, decimals: int = 1) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.{decimals}f}"


def viewer_data(data: SetReport) -> dict[str, Any]:
    """Return one set as viewer.js reads it."""
    return {
        "name": data.name,
        "isLabelled": bool(data.structures),
        "structures": list(data.dice_or_quality),
        "cases": [_case(case, data) for case in data.cases],
    }


def _case(case: CaseReport, data: SetReport) -> dict[str, Any]:
    """Return one case. Its `rows` are in the order of its slices' masks: name, colour, Dice or quality, and cells."""
    columns, rows = _score_table(case) if data.structures else _estimate_table(case)
    legend, values = data.structures or list(case.sizes), case.dice_or_quality
    distances = case.routing.distances if case.routing else {}
    return {
        "name": case.name,
        "status": case.status,
        "message": case.message,
        "experts": case.experts,
        "margin": case.routing and round(case.routing.margin, 3),
        "distances": {name: format_number(distance, 2) for name, distance in distances.items()},
        "mean": _rounded(mean_of(values.values())),
        "stack": case.stack and asdict(case.stack),
        "columns": columns,
        "rows": [[name, legend_colour(legend.index(name)), _rounded(values.get(name)), cells] for name, *cells in rows],
    }


def _score_table(case: CaseReport) -> tuple[list[str], list[list[str]]]:
    """Return the column headings, and a row of cells for each structure that starts with its name."""
    unit, rows = case.scores[0].unit if case.scores else "", []
    for score in case.scores:
        dice = "missed" if score.missed else "false" if score.false_positive else format_number(score.dice)
        rows.append([score.structure, dice, *map(format_number, (score.surface_dice, score.hd95, score.asd))])
    return ["Dice", "surface Dice", f"HD95 {unit}", f"ASD {unit}"], rows


def _estimate_table(case: CaseReport) -> tuple[list[str], list[list[str]]]:
    """Return the column headings, and a row of cells for each structure that starts with its name."""
    rows = []
    for name, size in case.sizes.items():
        estimates = (format_number(getattr(case.estimates.get(name), key, None), 2) for key in ESTIMATES)
        rows.append([name, format_number(size, int(case.unit == "ml")), *estimates])
    return [case.unit, "quality", "agree.", "conf.", "plaus.", "simil."], rows


def _rounded(value: float | None) -> float | None:
    return value and round(value, 4)
