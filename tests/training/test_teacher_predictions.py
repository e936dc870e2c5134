from types import SimpleNamespace

from graftseg.training.pseudo_labels.predictions import CachedScanPredictor


def test_nesting_counts_only_the_structures_that_are_drawn():
    heads = [SimpleNamespace(name=name) for name in ("necrosis", "liver", "tumour", "spleen")]
    parents = {"necrosis": "tumour", "tumour": "liver", "liver": "abdomen", "spleen": "abdomen"}
    proposer = CachedScanPredictor(None, heads, parents, None)
    assert proposer.members == [[0], [0, 1, 2], [0, 2], [3]]
    assert proposer.nested == [2, 0] and proposer.outermost == {1: [0, 1, 2], 3: [3]}
