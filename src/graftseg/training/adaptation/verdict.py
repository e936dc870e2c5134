"""Whether an adaptation is stored, and with what verdict."""

from collections.abc import Sequence

from graftseg.errors import TrainingError
from graftseg.recipes import Adapting
from graftseg.store.records import Expert, Structure
from graftseg.store.signs import Adaptation
from graftseg.training.adaptation.judging import Judgement

_PLAUSIBLE = 0.65
_LOST = 0.3  # one structure's quality


def conclude(
    judgement: Judgement,
    heads: Sequence[Structure],
    settings: Adapting,
    start: Expert | None,
    had_source: bool,
    cases: int,
) -> Adaptation:
    signs = judgement.signs([head for head in heads if not head.is_guide])
    adaptation = Adaptation(
        started_from=start.name if start else None,
        had_source=had_source,
        target_cases=cases,
        judged_cases=len(judgement.cases),
        signs=signs,
        verdict="doubtful",
    )
    lost = [name for name, each in signs.items() if each.quality < _LOST]
    if adaptation.quality < settings.least_quality:
        raise TrainingError(
            f"The adaptation did not work, and nothing was stored. Its quality, judged without labels, is "
            f"{adaptation.quality:.2f} of the {settings.least_quality:g} needed"
            + (f", and {', '.join(lost)} could not be found reliably" if lost else "")
            + ". Check that the scans show the structures whole, at their true spacing, or"
            " give more --minutes."
        )
    # Without priors, a network that is consistently wrong would pass.
    is_plausible = adaptation.quality >= _PLAUSIBLE and not lost and any(head.prior for head in heads)
    return adaptation.model_copy(update={"verdict": "plausible"}) if is_plausible else adaptation
