"""Cavities and lesions. The predictions are perfect here, so that only the nesting is tested."""

import itertools

import numpy as np
import pytest
from variants import derive, voxels

from graftseg import Model
from graftseg.config.planning import NestingRules
from graftseg.inference.segmenting import LoadedExpert
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.training.hierarchy import share_inside

HOLE_SHARE = NestingRules().hole_share


@pytest.fixture
def by_level(monkeypatch):
    """Make every expert predict each structure as the grey levels that are listed for its name."""

    def use(levels):
        def segment(expert, scan, options=None):
            indices = np.zeros(scan.geometry.shape, np.uint8)
            for index, structure in enumerate((head for head in expert.heads if not head.is_auxiliary), 1):
                indices[np.isin(np.rint(scan.pixels[0] / 100), levels[structure.name])] = index
            return Segmentation([head.name for head in expert.heads], indices)

        monkeypatch.setattr(LoadedExpert, "segment", segment)

    return use


def _disc(x, y, radius):
    return np.hypot(*(np.indices((64, 64, 3))[:2] - np.reshape([x, y], (2, 1, 1, 1)))) < radius


def _thick_wall(rng):
    """Return a wall that has about three times the area of its cavity."""
    x, y, radius = *rng.uniform(28, 36, 2), rng.uniform(7, 10)
    return np.select([_disc(x, y, radius), _disc(x, y, radius + rng.uniform(7, 9))], [2, 1])


def _organ_with_lesion(rng):
    """The lesion is always there, and as regular in size as a cavity. Only its position varies."""
    x, y = rng.uniform(28, 36, 2)
    return np.select(
        [_disc(x + rng.uniform(-8, 8), y + rng.uniform(-8, 8), rng.uniform(7, 10)), _disc(x, y, 22)], [2, 1]
    )


def _data(hearts, folder, anatomy, levels):
    """Write a data set in which each structure's label covers the grey levels that `levels` lists for it."""
    rng = np.random.default_rng(0)

    def change(*_):
        truth = anatomy(rng)
        labels = np.select([np.isin(truth, own) for own in levels.values()], range(1, len(levels) + 1))
        return (100 * truth + rng.uniform(-20, 20, truth.shape)).astype(np.float32), labels

    return derive(hearts, folder, {name: value for value, name in enumerate(levels, 1)}, change)


def _learned(hearts, folder, anatomy, levels, order):
    model = Model(folder / "model", quiet=True)
    for step, names in enumerate(order):
        data = _data(hearts, folder / f"data{step}", anatomy, {name: levels[name] for name in names})
        model.learn(data, name=f"step{step}", steps=1, extends="step0" if step else None)
    return model, next((data / "imagesTr").iterdir())


@pytest.mark.parametrize(
    "order",
    [[["outer"], ["inner"]], [["inner"], ["outer"]], [["outer", "inner"]]],
    ids=["outer first", "inner first", "together"],
)
@pytest.mark.parametrize("anatomy", [_thick_wall, _organ_with_lesion])
def test_a_wall_leaves_its_cavity_out_and_an_organ_includes_its_lesion(anatomy, order, by_level, hearts, tmp_path):
    by_level(levels := {"outer": [1], "inner": [2]})
    model, scan = _learned(hearts, tmp_path, anatomy, levels, order)
    result, truth, is_lesion = model.predict(scan), np.rint(voxels(scan) / 100), anatomy is _organ_with_lesion
    assert (truth == 1).sum() > 2 * (truth == 2).sum()
    assert (result.parents, result.hosts) == ({"inner": "outer"} if is_lesion else {}, {})
    assert np.array_equal(result.structure("outer"), truth > 0 if is_lesion else truth == 1)
    assert np.array_equal(result.structure("inner"), truth == 2)


def _two_organs(*lesions):
    organs = np.select([_disc(17, 32, 15), _disc(47, 32, 15)], [1, 3])
    return np.where(np.any([_disc(*lesion) for lesion in lesions], 0), organs + 10, organs)


@pytest.mark.parametrize("trained_in", [17, 60], ids=["another organ", "no organ"])
def test_a_lesion_shows_in_an_organ_that_held_none_in_training(trained_in, by_level, hearts, tmp_path):
    radii = itertools.cycle([1, 5, 2.5])

    def anatomy(rng):
        return _two_organs((trained_in, rng.uniform(26, 38) if trained_in == 17 else 5, next(radii)))

    by_level(levels := {"left": [1, 11], "right": [3, 13], "lesion": [10, 11, 13]})
    model, _ = _learned(hearts, tmp_path, anatomy, levels, [["left", "right"], ["lesion"]])

    def predicted(name, lesion):
        scan = next((_data(hearts, tmp_path / name, lambda _: _two_organs(lesion), levels) / "imagesTr").iterdir())
        return model.predict(scan), np.rint(voxels(scan) / 100)

    result, truth = predicted("inside", (47, 32, 4))
    assert result.hosts == {"lesion": ("right",)} and np.array_equal(result.mask == 3, truth == 13)
    result, truth = predicted("reaching over", (29, 32, 5))
    assert (
        (truth == 13).any() and (result.mask[truth == 13] == 2).all() and "right" not in result.hosts.get("lesion", ())
    )


def test_a_lesion_is_not_found_in_a_scan_without_its_organ(by_level, hearts, tmp_path):
    by_level(levels := {"organ": [1], "lesion": [2]})
    model, scan = _learned(hearts, tmp_path, _organ_with_lesion, levels, [["organ"], ["lesion"]])
    assert model.predict(scan).structure("lesion").any()
    by_level({"organ": [], "lesion": [2]})
    assert not model.predict(scan).mask.any()


def test_a_hole_in_a_predicted_organ_counts_as_inside_it():
    organ, lesion = np.zeros((2, 1, 12, 12), bool)
    lesion[0, 4:6, 4:6] = True
    organ[0, 1:10, 1:10] = ~lesion[0, 1:10, 1:10]
    assert (share_inside(lesion, organ, HOLE_SHARE), share_inside(organ, lesion, HOLE_SHARE)) == (1, 0)


def test_what_lies_in_a_wide_cavity_does_not_lie_in_the_wall():
    wall, clot = np.zeros((2, 1, 14, 14), bool)
    wall[0, 1:13, 1:13], wall[0, 3:11, 3:11], clot[0, 4:6, 4:6] = True, False, True
    assert share_inside(clot, wall, HOLE_SHARE) == 0
