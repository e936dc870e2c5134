"""Scans that are flipped, cut or padded get the right mask, and a doubtful mask says so."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from variants import ABDOMEN, voxels, write_abdomens

from graftseg import Model
from graftseg.demo.phantoms import mole, write_moles
from graftseg.inference.orientation import AS_STORED, segment_in_best_orientation
from graftseg.inference.segmenting import InferenceOptions
from graftseg.metrics import dice
from graftseg.scans import read_scan
from graftseg.store.folder import Snapshot
from graftseg.store.writing import writing


@pytest.fixture(scope="module")
def abdomen(tmp_path_factory):
    """A model, and a new scan with its labels."""
    folder = tmp_path_factory.mktemp("abdomen")
    model = Model(folder / "model", quiet=True)
    model.learn(write_abdomens(folder / "train", 10, 0), name="abdomen", steps=120)
    new = write_abdomens(folder / "new", 1, 1)
    return model, nib.load(new / "imagesTr/abdomen_00_0000.nii.gz"), voxels(new / "labelsTr/abdomen_00.nii.gz")


@pytest.fixture(scope="module")
def skin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skin")
    model = Model(folder / "model", quiet=True)
    model.learn(write_moles(folder / "train", 24, 3, side=64), name="mole", steps=150)
    return model


def _reasons(result):
    return {(each.structure, each.reason) for each in result.review}


def test_a_file_and_its_nibabel_and_simpleitk_images_give_one_mask_with_nothing_to_review(abdomen):
    model, image, labels = abdomen
    result = model.predict(image.get_filename())
    assert not result.review and min(dice(result.mask == v, labels == v) for v in ABDOMEN.values()) > 80
    assert np.array_equal(model.predict(image).mask, result.mask)
    assert np.array_equal(model.predict(SimpleITK.ReadImage(image.get_filename())).mask, result.mask.T)


@pytest.mark.parametrize(
    "reorient",
    [lambda a: a[::-1], lambda a: a[:, ::-1], lambda a: a[..., ::-1], lambda a: a[::-1, ::-1], lambda a: a.T],
    ids=["left-right", "front-back", "head-foot", "half-turn", "axes-reversed"],
)
def test_voxels_that_are_reoriented_against_their_header_or_have_none_get_the_right_mask(abdomen, reorient):
    model, image, _ = abdomen
    expected = model.predict(image, probabilities=True)
    for geometry in ({"affine": image.affine}, {"spacing_mm": (6, 6, 6)}):
        result = model.predict(reorient(image.get_fdata()), probabilities=True, **geometry)
        assert _reasons(result) == {(None, "reoriented")}
        assert np.array_equal(result.mask, reorient(expected.mask))
        assert np.array_equal(result.probability("liver"), reorient(expected.probability("liver")))


@pytest.mark.parametrize("is_released", [False, True])
def test_a_part_of_a_scan_marks_cut_organs_and_not_the_aorta_and_leaves_the_rest_empty(abdomen, tmp_path, is_released):
    model, image, _ = abdomen
    if is_released:  # its priors do not say how often the training scans cut a structure
        model = Model(shutil.copytree(model.folder, tmp_path / "m"), quiet=True)
        with writing(model.folder) as writer:
            (expert,) = writer.model.experts
            old = [s.replace(prior=s.prior.replace(cut=None)) for s in expert.structures]
            writer.keep_only([expert.replace(structures=tuple(old))])
    nib.save(image.slicer[:, :, 27:], tmp_path / "top.nii.gz")
    (outcome,) = model.predict_files(tmp_path / "top.nii.gz", tmp_path / "out")
    rows = {row["structure"]: row for row in csv.DictReader((tmp_path / "out/volumes.csv").open(encoding="utf-8-sig"))}
    assert _reasons(outcome) == {("liver", "truncated"), ("spleen", "truncated")}
    assert (rows["liver"]["review"], rows["aorta"]["review"], float(rows["kidney"]["volume_ml"])) == (
        "truncated",
        "",
        0,
    )


@pytest.mark.parametrize(("probability", "is_reoriented"), [(0.98, True), (0.9, False)])
def test_more_usual_sizes_reorient_a_scan_only_if_the_network_is_as_confident(abdomen, probability, is_reoriented):
    model, image, _ = abdomen
    scan, (expert,) = read_scan(image.get_filename()), Snapshot.open(model.folder).experts
    found = model.predict(image).own_masks.segmentations["liver"][0]
    aorta = scan.pixels[0].min(0) > 150

    def segment(oriented, _):
        """In the slices as they are stored, the organs are a quarter of their size."""
        is_as_stored = oriented.pixels.shape[2:] == aorta.shape and oriented.pixels[0][:, aorta].mean() > 150
        scale, confidence = (0.25, 0.98) if is_as_stored else (1, probability)
        changed = {
            name: replace(each, size=scale * each.size, confidence=confidence)
            for name, each in found.measurements.items()
        }
        return replace(found, measurements=changed)

    orientation, _ = segment_in_best_orientation(
        scan, AS_STORED, expert, SimpleNamespace(segment=segment), InferenceOptions()
    )
    assert (orientation != AS_STORED) == is_reoriented


def test_settings_decide_whether_a_scan_is_reoriented_and_what_is_implausible(abdomen):
    model, image, _ = abdomen
    never = {"orientation.most_distance": 0, "orientation.least_gain": 1}
    flipped = model.predict(image.get_fdata()[..., ::-1], affine=image.affine, settings=never)
    assert (None, "reoriented") not in _reasons(flipped)
    assert ("liver", "implausible") in _reasons(model.predict(image, settings={"review.size_deviations": 0}))


def test_healthy_skin_gets_an_empty_mask_and_a_second_mole_is_kept(skin):
    rng = np.random.default_rng(7)
    cases = [mole(rng, 128) for _ in range(6)]
    corners = [image[:32, :40] for image, mask in cases if not mask[:36, :44].any()]
    assert len(corners) > 3 and not any(skin.predict(corner).mask.any() for corner in corners)
    assert all(dice(skin.predict(image).mask > 0, mask) > 85 for image, mask in cases)
    image, mask = next((image, mask) for image, mask in cases if not mask[:44, :52].any())
    second = np.hypot(*(np.indices(mask.shape) - 20)) < 12
    found = skin.predict(np.where(second[..., None], np.median(image[mask], 0), image)).mask > 0
    assert found[second].mean() > 0.6 and found[mask].mean() > 0.85


@pytest.mark.parametrize("blank", [0, 255])
def test_an_image_in_the_corner_of_a_blank_field_is_segmented_as_it_is_alone(skin, blank):
    fixture = Path(__file__).parents[1] / "fixtures" / "format-1"
    released = Model(fixture / "model"), np.asarray(Image.open(fixture / "scans" / "mole.png"))
    for model, image in ((skin, mole(np.random.default_rng(1), 64)[0]), released):
        margins = (0, len(image)), (70, 0)
        alone, padded = model.predict(image), model.predict(np.pad(image, (*margins, (0, 0)), constant_values=blank))
        assert alone.mask.any() and np.array_equal(padded.mask, np.pad(alone.mask, margins))
