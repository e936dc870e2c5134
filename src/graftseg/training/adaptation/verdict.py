"""Decide from the quality estimates whether an adapted expert is stored, and whether as plausible or as doubtful."""

from collections.abc import Sequence

from graftseg.config.adaptation import AdaptationSettings
from graftseg.runtime.errors import TrainingError
from graftseg.store.adaptation import Adaptation
from graftseg.store.records import Expert, Structure
from graftseg.training.adaptation.quality import QualityReport


def accept_or_refuse(
    report: QualityReport,
    heads: Sequence[Structure],
    settings: AdaptationSettings,
    start: Expert | None,
    had_source: bool,
    cases: int,
) -> Adaptation:
    """Return the record of the adaptation. Raise `TrainingError` if its quality is too low for it to be stored."""
    estimates = report.estimates([head for head in heads if not head.is_auxiliary])
    adaptation = Adaptation(
        started_from=start.name if start else None,
        had_source=had_source,
        target_cases=cases,
        assessed_cases=len(report.cases),
        estimates=estimates,
        verdict="doubtful",
    )
    least = settings.quality.missed_share * settings.least_quality
    missed = [name for name, each in estimates.items() if each.quality < least]
    if adaptation.quality < settings.least_quality or 2 * len(missed) > len(estimates):
        raise TrainingError(
            f"The adaptation did not work, and nothing was stored. Its quality, estimated without labels, is "
            f"{adaptation.quality:.2f}, where {settings.least_quality:g} is needed"
            + (f", and {', '.join(missed)} could not be found reliably" if missed else "")
            + ". Check that the scans show the structures whole, at their true spacing, or give more --minutes."
        )
    return adaptation if adaptation.doubtful else adaptation.replace(verdict="plausible")
