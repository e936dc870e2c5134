"""`--quality`, `--probabilities` and `--preview`, and the shortcuts that the usual quality takes."""

from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from variants import voxels

from graftseg import GraftsegError, Model, evaluate_masks
from graftseg.metrics import dice
from graftseg.networks.segmenter import Segmenter
from graftseg.outputs.manifest import Manifest

FIXTURES = Path(__file__).parents[1] / "fixtures"
LIVER, MOLE = FIXTURES / "format-4/scans/liver.nii.gz", FIXTURES / "format-1/scans/mole.png"


def _model(number):
    return Model(FIXTURES / f"format-{number}/model", quiet=True)


def test_the_best_quality_is_another_mask_of_the_same_thing():
    fast, best = (_model(4).predict(LIVER, quality=quality).mask > 0 for quality in ("fast", "best"))
    assert 90 < dice(fast, best) < 100
    with pytest.raises(GraftsegError, match="fast or best"):
        _model(4).predict(LIVER, quality="good")


@pytest.mark.parametrize(("gap_mm", "quality", "shares"), [(4, "fast", True), (12, "fast", False), (4, "best", False)])
def test_slices_share_the_backbone_only_where_they_lie_as_close_as_in_training(monkeypatch, gap_mm, quality, shares):
    counts = Counter()
    for name in ("encode", "decode"):
        step = getattr(Segmenter, name)
        monkeypatch.setattr(Segmenter, name, lambda s, x, y, n=name, f=step: counts.update({n: len(x)}) or f(s, x, y))
    _model(4).predict(voxels(LIVER), (4, 4, gap_mm), expert="liver", quality=quality)
    assert counts["encode"] < 0.8 * counts["decode"] if shares else counts["encode"] == counts["decode"]


def test_probabilities_read_as_0_to_1_and_explain_the_mask(tmp_path):
    (outcome,) = _model(4).predict_files(LIVER, tmp_path, probabilities=True)
    saved = nib.load(tmp_path / "probabilities/liver/liver.nii.gz")
    probabilities, mask = saved.get_fdata(), voxels(tmp_path / outcome.output) > 0
    assert np.array_equal(saved.affine, nib.load(LIVER).affine) and len(np.unique(probabilities)) > 50
    assert dice(probabilities > 0.5, mask) > 99.5 and np.array_equal(mask, _model(4).predict(LIVER).mask > 0)
    assert _model(4).predict(LIVER, probabilities=True).probability("Liver") == pytest.approx(probabilities, abs=1e-6)
    with pytest.raises(GraftsegError, match="probabilities=True"):
        _model(4).predict(LIVER).probability("liver")


def test_a_2d_image_gets_its_probabilities_and_preview_as_png(tmp_path):
    (outcome,) = _model(1).predict_files(MOLE, tmp_path, probabilities=True, preview=True)
    probabilities, mask = (
        np.asarray(Image.open(p)) for p in (*tmp_path.glob("probabilities/mole/*"), tmp_path / "mole.png")
    )
    assert dice(probabilities > 127, mask > 0) > 99 and Image.open(tmp_path / "previews/mole.png").mode in ("RGB", "P")
    assert set(outcome.extras) == {"previews/mole.png", "probabilities/mole"}


def test_extras_are_kept_made_again_or_removed_with_their_mask(tmp_path):
    model, preview = _model(1), tmp_path / "previews/mole.png"
    model.predict_files(MOLE, tmp_path, preview=True)
    preview.unlink()
    model.predict_files(MOLE, tmp_path, preview=True)
    model.predict_files(MOLE, tmp_path, format="nifti")  # another mask, beside the first
    assert preview.exists()
    model.predict_files(MOLE, tmp_path, quality="best")
    assert not preview.exists() and not Manifest.read(tmp_path).begun


def test_a_preview_that_somebody_changed_is_not_overwritten(tmp_path):
    _model(1).predict_files(MOLE, tmp_path, preview=True)
    (tmp_path / "previews/mole.png").write_bytes(b"with my notes")
    (outcome,) = _model(1).predict_files(MOLE, tmp_path, preview=True, quality="best")
    assert (outcome.status, outcome.extras) == ("ok", {}) and "Kept previews/mole.png" in outcome.message
    _model(1).predict_files(MOLE, tmp_path, quality="best")
    assert (tmp_path / "previews/mole.png").read_bytes() == b"with my notes"


def test_a_mask_never_keeps_the_probabilities_of_another(tmp_path):
    def run(**options):
        _model(1).predict_files(MOLE, tmp_path, probabilities=True, **options)
        return [path.read_bytes() for path in tmp_path.glob("probabilities/mole/*")]

    assert run() != run(format="masks", quality="best") != run() == run()


def test_a_speckled_prediction_of_many_structures_is_scored_and_not_taken_for_an_image(tmp_path):
    labels = np.kron(np.arange(36, dtype=np.uint8).reshape(6, 6, 1), np.ones((4, 4, 4), np.uint8))
    speckled = np.random.default_rng(0).permuted(labels)
    for name, values in {"data/images": labels, "data/labels": labels, "masks": speckled}.items():
        (tmp_path / name).mkdir(parents=True)
        nib.save(nib.Nifti1Image(values, np.eye(4)), tmp_path / name / "a.nii.gz")
    assert 0 < evaluate_masks(tmp_path / "masks", tmp_path / "data").dice < 10
