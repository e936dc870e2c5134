"""The HTML report on a model and its results on some data. Without data, torch is not imported."""

from graftseg.report.writing import write_report

__all__ = ["write_report"]
