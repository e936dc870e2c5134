"""Labels as codes."""

import numpy as np
from transforms.organs import STRUCTURES

from graftseg.datasets import Labels
from graftseg.transforms.label_codes import EncodedLabels


def test_an_auxiliary_label_overlaps_the_others_and_leaves_the_unknown_unknown():
    values, ignored = np.array([[[0, 1, 2, 0, 2, 0]]], np.uint8), np.arange(6)[None, None] == 5
    encoded = EncodedLabels.of(Labels(values, ignored, (True, True)), STRUCTURES)
    extended = encoded.with_structure(np.array([[[0, 0, 0, 1, 1, 1]]], bool))
    assert extended.table[extended.codes.ravel()].T.tolist() == [
        [0, 1, 0, 0, 0, 0],
        [0, 0, 1, 0, 1, 0],
        [0, 0, 0, 1, 1, 0],
    ]
    assert (extended.codes == len(extended.table) - 1).tolist() == ignored.tolist()
    assert (extended.annotated, encoded.with_structure(None).annotated) == ((True, True, True), (True, True, False))
