"""An expert's card: what it segments, on which scans, how well, on what, and under which terms."""

from typing import Any

from graftseg.store.records import Expert


def card(*experts: Expert) -> dict[str, Any]:
    """Return the last expert's card, as values that JSON can hold. The experts before it are its dependencies."""
    *dependencies, expert = experts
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
        "depends_on": [card(other) for other in dependencies],
    }


def modality(expert: Expert) -> str:
    """Describe an expert's scans, as far as their pixel values showed. Their tags are never stored."""
    if expert.plan.preprocessing.is_2d:
        return {True: "colour 2D images", False: "grey 2D images", None: "2D images"}[expert.acceptance.colour]
    return {True: "CT volumes", False: "volumes other than CT", None: "volumes"}[expert.acceptance.hounsfield]
