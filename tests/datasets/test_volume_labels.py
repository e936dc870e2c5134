import json

import nibabel as nib
import numpy as np
import pytest
from scans.builders import (
    AFFINE,
    ORIENTATIONS,
    SHAPE,
    blocks,
    disc,
    inside,
    noise,
    patch_header,
    ramp,
    random_affine,
    save_itk,
    save_nifti,
)
from scipy import ndimage

from graftseg import Model, check, evaluate_masks
from graftseg.datasets import open_dataset
from graftseg.runtime.errors import DataError


@pytest.fixture
def mask(tmp_path):
    """Return where to save the mask of a one-case data set."""
    save_nifti(tmp_path / "images/a.nii", ramp())
    return tmp_path / "labels/a.nii"


def load(root, **declaration):
    if declaration:
        (root / "dataset.json").write_text(json.dumps(declaration))
    dataset = open_dataset(root)
    return dataset, dataset.load(dataset.cases[0])[1]


def shifted(*voxels):
    return AFFINE @ nib.affines.from_matvec(np.eye(3), voxels)


def test_float_labels_are_rounded_not_truncated(tmp_path, mask):
    save_nifti(mask, blocks(0.9882, 2.0235, -1e-7, np.nan, dtype=np.float32))
    assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))


def test_sparse_values_are_kept(tmp_path, mask):
    save_nifti(mask, blocks(205, 420, 500, 820, dtype=np.int16))
    dataset, labels = load(tmp_path)
    assert [(s.name, s.value) for s in dataset.structures] == [(None, v) for v in (205, 420, 500, 820)]
    assert np.array_equal(labels.values, inside(blocks(205, 420, 500, 820, dtype=np.int16)))
    assert labels.values.dtype == np.uint16 and labels.ignored is None and labels.annotated == (True,) * 4


def test_a_mask_in_any_storage_order_lands_on_the_same_anatomy(tmp_path, mask):
    for orientation in ORIENTATIONS:
        save_nifti(mask, blocks(1, 2), shifted(1e-5, 1e-8, 0), orientation)
        assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))


def test_a_cropped_or_finer_mask_is_aligned_in_world_space(tmp_path, mask):
    save_nifti(mask, blocks(1, 2)[1:3, 1:3, 1:], shifted(1, 1, 1))
    assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))
    finer = blocks(1, 2).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    save_nifti(mask, finer, shifted(-0.25, -0.25, -0.25) @ np.diag([0.5, 0.5, 0.5, 1]), ORIENTATIONS[21])
    assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))


def test_a_mask_elsewhere_in_the_world_is_refused_with_both_geometries(tmp_path, mask):
    save_nifti(mask, blocks(1), shifted(100, 0, 0))
    with pytest.raises(DataError, match=r"does not overlap.*\(143.75, 24, 9.5\).*\(-6.25, 24, 9.5\)"):
        load(tmp_path)


def test_a_mask_saved_with_the_identity_is_refused_even_where_it_overlaps(tmp_path, mask):
    save_nifti(tmp_path / "images/a.nii", ramp(), np.diag([1.2, 1.2, 2, 1]))
    save_nifti(mask, blocks(1), np.eye(4))
    with pytest.raises(DataError, match="without its position"):
        load(tmp_path)


def test_a_mask_with_no_position_goes_voxel_for_voxel(tmp_path, mask):
    save_nifti(tmp_path / "images/a.nii", ramp(), np.diag([-2.0, -2, 3, 1]))
    patch_header(save_nifti(mask, blocks(1, 2)), sform_code=0, qform_code=0)
    assert np.array_equal(load(tmp_path)[1].values, blocks(1, 2).T)


def test_a_mask_made_on_the_images_qform_goes_voxel_for_voxel(tmp_path, mask):
    image = nib.Nifti1Image(ramp(), AFFINE)
    image.set_qform(shifted(2, 0, 0), code=1, update_affine=False)
    nib.save(image, tmp_path / "images/a.nii")
    save_nifti(mask, blocks(1, 2), shifted(2, 0, 0))
    assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))


AROUND_ORIGIN = nib.affines.from_matvec(np.diag([-1.5, -2, 3]), (6.2, 7.3, -0.5))


@pytest.mark.parametrize("affine", [AROUND_ORIGIN, AFFINE, random_affine(2), np.diag([-1.5, 2, 3, 1])])
@pytest.mark.parametrize("directions", ["RAS", "LPS", "kept"])
def test_a_mask_that_kept_only_its_shape_and_spacing_goes_voxel_for_voxel(tmp_path, mask, affine, directions):
    spacing = np.diag(nib.affines.voxel_sizes(affine))
    steps = {"RAS": spacing, "LPS": spacing * [-1, -1, 1], "kept": affine[:3, :3]}[directions]
    save_nifti(tmp_path / "images/a.nii", blocks(1, 2, 3), affine)
    save_itk(mask, blocks(1, 2, 3), nib.affines.from_matvec(steps))
    dataset = open_dataset(tmp_path)
    scan, labels = dataset.load(dataset.cases[0])
    assert np.array_equal(labels.values, scan.pixels[0])


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        pytest.param(blocks(1, 2), shifted(1, 0, 0), "puts them elsewhere", id="shifted"),
        pytest.param(blocks(1, 2), AFFINE @ np.diag([1, 1, 0.5, 1]), "puts them elsewhere", id="slice spacing lost"),
        pytest.param(blocks(1, 2).T, AFFINE, "puts them elsewhere", id="axes reversed"),
        pytest.param(np.ones((2, 2, 2), np.uint8), shifted(5, 0, 0), "4 of its 8 labelled", id="a crop sticks out"),
        pytest.param(np.ones((8, 2, 2), np.uint8), shifted(4.125, 0, 0) * [0.25, 1, 1, 1], "8 of its 32", id="finer"),
    ],
)
def test_labels_are_never_moved_or_clipped(tmp_path, mask, values, affine, cause):
    save_nifti(mask, values, affine)
    with pytest.raises(DataError, match=rf"{cause}.*The mask is .* the image is 6 x 5 x 4 .*\(-6.25, 24, 9.5\)"):
        load(tmp_path)


def test_a_cropped_mask_that_lost_its_origin_is_refused_even_inside_the_image(tmp_path, mask):
    save_nifti(tmp_path / "images/a.nii", ramp(), AROUND_ORIGIN)
    save_nifti(mask, np.ones((2, 2, 1), np.uint8), np.diag([1.5, 2, 3, 1]))
    with pytest.raises(DataError, match="without its position"):
        load(tmp_path)


def test_a_mask_may_reach_past_its_image_where_no_label_is_lost(tmp_path, mask):
    save_nifti(mask, np.pad(blocks(1, 2), 2), shifted(-2, -2, -2))
    assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))
    save_nifti(mask, np.ones((2, 2, 1), np.uint8), shifted(1.5, 1.5, 1.5) @ np.diag([4.5, 4, 4, 1]))
    assert load(tmp_path)[1].values.all()
    save_nifti(mask, blocks(1, 2), shifted(0.3, -0.3, 0))
    assert np.array_equal(load(tmp_path)[1].values, inside(blocks(1, 2)))


def test_every_command_refuses_a_misplaced_mask(tmp_path):
    data, masks = tmp_path / "data", tmp_path / "masks"
    for name in "abc":
        save_nifti(data / f"images/{name}.nii", ramp())
        save_nifti(data / f"labels/{name}.nii", blocks(1), shifted(name == "a", 0, 0))
        save_nifti(masks / f"{name}.nii", blocks(1), shifted(name == "b", 0, 0))
    assert "labels/a.nii: the mask has as many voxels" in "".join(check(data).problems)
    with pytest.raises(DataError, match="puts them elsewhere"):
        Model(tmp_path / "model", quiet=True).learn(data, name="block", steps=1)
    failures = evaluate_masks(masks, data, quiet=True).failures
    assert (
        "labels/a.nii: the mask has as many" in failures["a"] and "masks/b.nii: the mask has as many" in failures["b"]
    )


def test_an_undeclared_value_is_named_with_its_file(tmp_path, mask):
    save_nifti(mask, blocks(1, 4))
    with pytest.raises(DataError, match=r"a\.nii: label 4 is not in dataset.json \(0-2\)"):
        load(tmp_path, labels={"background": 0, "liver": 1, "tumour": 2})


@pytest.mark.parametrize(
    "image", [noise(*SHAPE), noise(*SHAPE) / 7, noise(*SHAPE) / 255, noise(*SHAPE, dtype=np.int16) - 100]
)
def test_an_image_given_as_a_label_is_named(tmp_path, mask, image):
    save_nifti(mask, image)
    with pytest.raises(DataError, match=r"labels/a\.nii.*an image"):
        load(tmp_path)


def test_an_atlas_of_many_labels_is_not_taken_for_an_image(tmp_path, mask):
    atlas = np.kron(ramp(4, 8, 8), np.ones((4, 4, 4), np.int16))
    save_nifti(tmp_path / "images/a.nii", atlas)
    save_nifti(mask, atlas)
    assert len(load(tmp_path)[0].structures) == 255


@pytest.mark.parametrize(("top", "dtype"), [(1, np.float32), (255, np.float32), (255, np.uint8)])
def test_a_smoothly_resampled_binary_volume_has_two_classes(tmp_path, mask, top, dtype):
    blurred = ndimage.uniform_filter(np.dstack([disc()] * 3).astype(float), 3)
    save_nifti(tmp_path / "images/a.nii", blurred)
    save_nifti(mask, (blurred * top).astype(dtype))
    assert np.array_equal(load(tmp_path)[1].values, inside(blurred > 0.5) * top)


def test_the_ignore_label_is_neither_structure_nor_background(tmp_path, mask):
    save_nifti(mask, blocks(1, 2))
    dataset, labels = load(tmp_path, labels={"background": 0, "liver": 1, "ignore": 2})
    assert [structure.name for structure in dataset.structures] == ["liver"]
    assert np.array_equal(labels.values, inside(blocks(1)))
    assert np.array_equal(labels.ignored, inside(blocks(0, 1)))


def test_regions_are_overlapping_structures(tmp_path, mask):
    save_nifti(mask, blocks(1, 2, 3))
    regions = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    dataset, labels = load(tmp_path, labels=regions, regions_class_order=[1, 2, 3])
    found = [(s.name, s.value, s.members) for s in dataset.structures]
    assert found == [("whole", 1, {1, 2, 3}), ("core", 2, {2, 3}), ("enhancing", 3, {3})]
    assert np.array_equal(labels.values, inside(blocks(1, 2, 3)))


def test_a_4d_label_map_gives_a_case_for_each_annotated_frame(tmp_path, mask):
    series = ramp(*SHAPE, 3)
    save_nifti(tmp_path / "images/a.nii", series)
    save_nifti(mask, np.stack([blocks(1), blocks(), blocks(2)], axis=3))
    dataset = open_dataset(tmp_path)
    assert [(case.name, case.patient) for case in dataset.cases] == [("a_frame00", "a"), ("a_frame02", "a")]
    scan, labels = dataset.load(dataset.cases[1])
    assert np.array_equal(scan.pixels, [inside(series[..., 2])])
    assert np.array_equal(labels.values, inside(blocks(2)))


def test_a_one_hot_mask_is_refused(tmp_path, mask):
    save_nifti(mask, np.stack([blocks(1), blocks(0, 1)], axis=3))
    with pytest.raises(DataError, match="fourth axis has length 2"):
        load(tmp_path)
