from types import SimpleNamespace

from graftseg.training.pseudo_labels.predictions import CachedScanPredictor


def test_nesting_counts_only_the_structures_that_are_predicted():
    heads = [SimpleNamespace(name=name) for name in ("necrosis", "liver", "tumour", "spleen")]
    parents = {"necrosis": "tumour", "tumour": "liver", "liver": "abdomen", "spleen": "abdomen"}
    predictor = CachedScanPredictor(None, heads, parents, None)
    assert predictor.members == [[0], [0, 1, 2], [0, 2], [3]]
    assert predictor.nested == [2, 0] and predictor.outermost == {1: [0, 1, 2], 3: [3]}
