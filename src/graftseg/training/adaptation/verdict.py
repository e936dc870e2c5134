"""Whether an adaptation is stored, and with what verdict."""

from collections.abc import Sequence

from graftseg.config.adaptation import AdaptationSettings
from graftseg.runtime.errors import TrainingError
from graftseg.store.adaptation import Adaptation
from graftseg.store.records import Expert, Structure
from graftseg.training.adaptation.quality import QualityReport

_LOST = 2 / 3  # of the least quality: a structure below this was not found


def conclude(
    judgement: QualityReport,
    heads: Sequence[Structure],
    settings: AdaptationSettings,
    start: Expert | None,
    had_source: bool,
    cases: int,
) -> Adaptation:
    estimates = judgement.estimates([head for head in heads if not head.is_auxiliary])
    adaptation = Adaptation(
        started_from=start.name if start else None,
        had_source=had_source,
        target_cases=cases,
        judged_cases=len(judgement.cases),
        estimates=estimates,
        verdict="doubtful",
    )
    lost = [name for name, each in estimates.items() if each.quality < _LOST * settings.least_quality]
    if adaptation.quality < settings.least_quality or 2 * len(lost) > len(estimates):
        raise TrainingError(
            f"The adaptation did not work, and nothing was stored. Its quality, judged without labels, is "
            f"{adaptation.quality:.2f}, where {settings.least_quality:g} is needed"
            + (f", and {', '.join(lost)} could not be found reliably" if lost else "")
            + ". Check that the scans show the structures whole, at their true spacing, or"
            " give more --minutes."
        )
    return adaptation if adaptation.doubtful else adaptation.replace(verdict="plausible")
