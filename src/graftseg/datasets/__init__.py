"""Open labelled data sets as people keep them: layouts, pairing, structures, checks and splits."""

from graftseg.datasets.cases import Case, Labels
from graftseg.datasets.checks import Survey, check, survey
from graftseg.datasets.dataset import Dataset, open_dataset
from graftseg.datasets.inputs import Input, find_inputs
from graftseg.datasets.predictions import read_prediction
from graftseg.datasets.splits import Split, split
from graftseg.datasets.structures import Structure
from graftseg.datasets.threads import read_each
from graftseg.datasets.unlabelled import find_unlabelled

__all__ = [
    "Case",
    "Dataset",
    "Input",
    "Labels",
    "Split",
    "Structure",
    "Survey",
    "check",
    "find_inputs",
    "find_unlabelled",
    "open_dataset",
    "read_each",
    "read_prediction",
    "split",
    "survey",
]
