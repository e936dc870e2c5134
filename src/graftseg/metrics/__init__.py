"""Measure how well masks agree with their references. docs/metrics.md states the definitions."""

from graftseg.metrics.evaluation import Evaluation, StructureSummary
from graftseg.metrics.overlap import dice
from graftseg.metrics.scoring import DEFAULT_TOLERANCE_MM, Score, score

__all__ = ["DEFAULT_TOLERANCE_MM", "Evaluation", "Score", "StructureSummary", "dice", "score"]
