import shutil

import numpy as np
import pytest
from scipy import ndimage
from variants import HEART, derive, write_livers

from graftseg import GraftsegError, Model
from graftseg.inference.segmenting import LoadedExpert
from graftseg.postprocessing.segmentation import Segmentation


def _core(image, labels):
    """A dark spot in the middle of the left ventricle."""
    depth = np.dstack([ndimage.distance_transform_edt(plane == 3) for plane in np.moveaxis(labels, 2, 0)])
    core = depth > 0.5 * depth.max((0, 1))
    return np.where(core, image * 0.6, image), core


def test_learning_that_would_change_no_mask_stops_and_names_replaces(model, hearts, tmp_path):
    respelled = derive(hearts, tmp_path / "data", {"Right Ventricle": 1, "MYOCARDIUM": 2, "leftventricle": 3})
    with pytest.raises(GraftsegError, match=r"no mask would change.*--replaces heart"):
        model.learn(respelled, name="again", steps=1)


def test_a_second_hospital_is_served_by_its_replacement_and_the_first_is_left_alone(
    model, hearts, new_hearts, heart_scan, tmp_path
):
    def inverted(image, labels):
        return image.max() - image, labels

    train, test = (derive(data, tmp_path / data.name, HEART, inverted) for data in (hearts, new_hearts))
    before, poor = model.predict(heart_scan).mask, model.evaluate(test, expert="heart").dice
    model.learn(train, name="other", replaces="heart", steps=60)
    assert model.evaluate(test).dice > max(poor + 20, 70)
    assert model.predict(test / "imagesTr" / heart_scan.name).experts == ("other",)
    assert np.array_equal(model.predict(heart_scan).mask, before)


def test_training_further_starts_from_the_weights_and_takes_over(model, hearts, new_hearts, heart_scan):
    model.learn(hearts, name="heart2", replaces="heart", steps=10)
    assert model.predict(heart_scan).experts == ("heart2",)
    assert model.evaluate(new_hearts).dice > 75
    with pytest.raises(GraftsegError, match="--replaces heart2"):
        model.learn(hearts, name="again", steps=1)
    model.learn(hearts, name="sibling", replaces="heart", steps=1)
    assert model.predict(heart_scan).experts == ("sibling",)


def test_a_replacement_for_sided_structures_stops_mirroring(clinic, moles, tmp_path):
    model = Model(shutil.copytree(clinic.folder, tmp_path / "m"), quiet=True)
    assert len(model.info()["experts"][1]["plan"]["view"]["flips"]) > 1
    assert model.learn(moles, name="eye", replaces="mole", labels={1: "left_eye"}, steps=1).plan.inference.flips == (
        (),
    )


@pytest.mark.parametrize("order", [("organ", "spot"), ("spot", "organ")])
def test_the_inner_structure_wins_in_either_order(order, hearts, new_hearts, heart_scan, tmp_path):
    data = {
        "organ": derive(hearts, tmp_path / "organ", {"organ": 1}, lambda i, v: (_core(i, v)[0], v > 1)),
        "spot": derive(hearts, tmp_path / "spot", {"spot": 1}, _core),
    }
    scan = derive(new_hearts, tmp_path / "new", {"spot": 1}, _core) / "imagesTr" / heart_scan.name
    model = Model(tmp_path / "m", quiet=True)
    for name in order:
        model.learn(data[name], name=name, steps=60)
    result, spot = model.predict(scan), model.predict(scan, expert="spot").mask > 0
    assert result.labels == dict(enumerate(order, 1))
    assert result.parents == {"spot": "organ"}
    assert spot.any() and np.array_equal(result.structure("spot"), spot)
    assert result.structure("organ").sum() > 4 * spot.sum()
    assert model.predict(scan, structures=["Spot"]).experts == ("spot",)
    assert model.evaluate(data["organ"]).dice > 88
    auxiliaries = [[each["name"] for each in expert["guides"]] for expert in model.info()["experts"]]
    assert auxiliaries == [[], ["organ"] if order[0] == "organ" else []]
    assert model.predict(scan, expert="spot").labels == {order.index("spot") + 1: "spot"}


def test_a_known_structure_under_a_new_name_is_pointed_out(model, hearts, tmp_path, capsys):
    data = derive(hearts, tmp_path / "data", {"lv": 1}, lambda image, labels: (image, labels == 3))
    Model(model.folder).learn(data, name="lv", steps=1)
    assert "'lv' covers much the same voxels as 'left_ventricle'" in capsys.readouterr().err


def test_a_lesion_that_is_labelled_alone_gets_the_familys_organ_as_an_auxiliary_label(tmp_path):
    both, new = write_livers(tmp_path / "both", 12, seed=0), write_livers(tmp_path / "new", 2, seed=1)
    organs = derive(both, tmp_path / "organs", {"liver": 1}, lambda image, labels: (image, labels > 0), ["CT"])
    lesions = derive(both, tmp_path / "lesions", {"tumour": 1}, lambda image, labels: (image, labels == 2), ["CT"])
    model = Model(tmp_path / "m", quiet=True)
    model.learn(organs, name="liver", steps=40)
    plan = model.learn(lesions, name="tumour", steps=80).plan
    assert (
        plan.augmentation.synthetic_lesions,
        plan.inference.normalising_organ,
        plan.inference.smoothing_mm,
    ) == (("tumour",), "liver", 0)
    assert [structure.dice > 70 for structure in model.evaluate(new).structures] == [True, True]
    result = model.predict(new / "imagesTr" / "liver_01_0000.nii.gz", structures=["tumour"])
    assert (result.experts, set(np.unique(result.mask))) == (("tumour",), {0, 2})


@pytest.fixture
def segment_boxes(monkeypatch):
    """Make every expert segment each of its structures as a given box of slices, rows and columns."""

    def use(boxes):
        def segment(expert, scan, options=None):
            indices = np.zeros(scan.geometry.shape, np.uint8)
            for index, head in enumerate(expert.heads, 1):
                if not head.is_auxiliary:
                    indices[boxes[head.name]] = index
            return Segmentation([head.name for head in expert.heads], indices)

        monkeypatch.setattr(LoadedExpert, "segment", segment)

    return use


def _learn_boxes(model, hearts, boxes, *names, **options):
    def labelled(image, labels):
        values = np.zeros(labels.shape[::-1], np.uint8)
        for value, name in enumerate(names, 1):
            values[boxes[name]] = value
        return image, values[:, ::-1, ::-1].T

    name = "-".join(names)
    data = derive(hearts, model.folder.with_name(name), {each: n for n, each in enumerate(names, 1)}, labelled)
    return model.learn(data, name=name, steps=1, **options)


def test_a_third_level_is_nested_in_the_second_and_shows_in_the_map(segment_boxes, hearts, heart_scan, tmp_path):
    boxes = {
        name: np.s_[:, 32 - half : 32 + half, 32 - half : 32 + half] for name, half in (("a", 20), ("b", 9), ("c", 3))
    }
    segment_boxes(boxes)
    model = Model(tmp_path / "m", quiet=True)
    for name in boxes:
        _learn_boxes(model, hearts, boxes, name)
    result = model.predict(heart_scan)
    assert result.parents == {"b": "a", "c": "b"} and (result.voxels[boxes["c"]] == 3).all()


def test_a_replacements_new_structure_takes_no_voxel_from_another_expert(segment_boxes, hearts, heart_scan, tmp_path):
    boxes = {"a": np.s_[:, :10], "b": np.s_[:, 20:40], "c": np.s_[:, 35:55]}
    segment_boxes(boxes)
    model = Model(tmp_path / "m", quiet=True)
    for name in "ab":
        _learn_boxes(model, hearts, boxes, name)
    _learn_boxes(model, hearts, boxes, "a", "c", replaces="a")
    result = model.predict(heart_scan)
    assert result.experts == ("a-c", "b") and result.voxels[0, [5, 37, 50], 0].tolist() == [1, 2, 3]


def test_a_lesion_of_either_lung_takes_voxels_from_both(segment_boxes, hearts, heart_scan, tmp_path):
    boxes = {"left": np.s_[:, 8:56, 4:28], "right": np.s_[:, 8:56, 36:60], "nodule": np.s_[:, 20:24, [10, 11, 50, 51]]}
    segment_boxes(boxes)
    model, starts = Model(tmp_path / "m", quiet=True), iter([10, 50, 10, 10, 50, 10, 10, 10, 50, 10])
    _learn_boxes(model, hearts, boxes, "left", "right")

    def one_nodule(image, labels):
        return image, np.pad(np.ones((4, 4, 3)), [(start := next(starts), 60 - start), (20, 40), (0, 0)])

    model.learn(derive(hearts, tmp_path / "nodules", {"nodule": 1}, one_nodule), name="nodule", steps=1)
    result = model.predict(heart_scan)
    assert (result.parents, result.hosts) == ({}, {"nodule": ("left", "right")})
    assert (result.voxels[boxes["nodule"]] == 3).all() and not (result.layer("left") & result.layer("right")).any()
