"""An expert's card: what it segments, on which scans, how well, on what, and under which terms."""

from collections.abc import Sequence
from typing import Any

from graftseg.store.records import Expert


def card(expert: Expert, others: Sequence[Expert] = ()) -> dict[str, Any]:
    """As values that JSON can hold. `others` travel with it."""
    training, adaptation, source = expert.training, expert.adaptation, expert.backbone.source
    return {
        "name": expert.name,
        "modality": modality(expert),
        "channels": expert.plan.preprocessing.channels,
        "sizes_mm": {name: [known.low, known.high] for name, known in expert.acceptance.sizes_mm.items()},
        "structures": [
            {
                "name": structure.name,
                "label": structure.value,
                "inside": expert.parents.get(structure.name),
                "validation_dice": training.validation_dice.get(structure.name),
            }
            for structure in expert.structures
        ],
        "training_cases": training.cases,
        "scored_cases": training.scored_cases,
        "adaptation": adaptation
        and {"scans": adaptation.target_cases, "verdict": adaptation.verdict, "quality": adaptation.quality},
        "recipe": expert.recipe.name,
        "backbone": {"name": source.name, "revision": source.revision, "blocks": expert.backbone.architecture.blocks},
        "release": training.release,
        "licence": expert.licence,
        "depends_on": [card(other) for other in others],
    }


def modality(expert: Expert) -> str:
    """As far as its scans' values showed it. Their tags are never kept."""
    if expert.plan.preprocessing.is_2d:
        return {True: "colour pictures", False: "grey pictures", None: "pictures"}[expert.acceptance.colour]
    return {True: "CT volumes", False: "volumes other than CT", None: "volumes"}[expert.acceptance.hounsfield]
