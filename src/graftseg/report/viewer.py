"""The cases as the viewer's script reads them, with every number already written out."""

from dataclasses import asdict
from typing import Any

from graftseg.rendering.colours import legend_colour
from graftseg.report.findings import CaseFindings, SetFindings
from graftseg.store.adaptation import QualityEstimates

_SIGNS = ("quality", *QualityEstimates.model_fields)


def figure(value: float | None, decimals: int = 1) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.{decimals}f}"


def viewer_data(data: SetFindings) -> dict[str, Any]:
    """A case's `rows` are its structures, in the order of its slides' outlines: name, colour, merit and cells."""
    return {
        "name": data.name,
        "isLabelled": bool(data.structures),
        "structures": list(data.merits),
        "cases": [
            {
                "name": case.name,
                "status": case.status,
                "message": case.message,
                "experts": case.experts,
                "margin": case.routing and round(case.routing.margin, 3),
                "distances": {name: figure(d, 2) for name, d in case.routing.distances.items()} if case.routing else {},
                "merit": _rounded(case.merit),
                "reel": case.reel and asdict(case.reel),
            }
            | (_scores(case, data) if data.structures else _signs(case))
            for case in data.cases
        ],
    }


def _scores(case: CaseFindings, data: SetFindings) -> dict[str, Any]:
    unit, merits = case.scores[0].unit if case.scores else "", case.merits
    rows = []
    for score in case.scores:
        cells = [figure(value) for value in (score.dice, score.surface_dice, score.hd95, score.asd)]
        if score.missed or score.false_positive:
            cells[0] = "missed" if score.missed else "false"
        colour = legend_colour(data.structures.index(score.structure))
        rows.append([score.structure, colour, _rounded(merits.get(score.structure)), cells])
    return {"columns": ["Dice", "surface Dice", f"HD95 {unit}", f"ASD {unit}"], "rows": rows}


def _signs(case: CaseFindings) -> dict[str, Any]:
    rows, merits = [], case.merits
    for place, (name, size) in enumerate(case.sizes.items()):
        estimates = case.estimates.get(name)
        cells = [figure(size, int(case.unit == "ml")), *(figure(getattr(estimates, s, None), 2) for s in _SIGNS)]
        rows.append([name, legend_colour(place), _rounded(merits.get(name)), cells])
    return {"columns": [case.unit, "quality", "agree.", "conf.", "plaus.", "like."], "rows": rows}


def _rounded(merit: float | None) -> float | None:
    return None if merit is None else round(merit, 4)
