"""Labels without names, whose values may be in another order than the model's."""

import re

import numpy as np
import pytest
from variants import HEART, derive

import graftseg
from graftseg import GraftsegError

OPTIONS = "--label 1=left_ventricle --label 2=myocardium --label 3=right_ventricle"
REVERSED = {1: "left_ventricle", 2: "myocardium", 3: "right_ventricle"}


def _unnamed(source, folder, change):
    (derive(source, folder, {}, change) / "dataset.json").unlink()
    return folder


def _reversed(image, labels):
    return image, np.choose(labels, [0, 3, 2, 1])


@pytest.fixture(scope="module")
def renumbered(tmp_path_factory, new_hearts):
    return _unnamed(new_hearts, tmp_path_factory.mktemp("renumbered"), _reversed)


def test_replacing_with_labels_in_another_order_stops_with_the_options_that_correct_it(model, renumbered, cts):
    with pytest.raises(GraftsegError, match=f"label 1 would be read as right_ventricle.*{OPTIONS}$"):
        model.learn(renumbered, name="other", replaces="heart", steps=1)
    with pytest.raises(GraftsegError, match=OPTIONS):
        model.adapt(source=renumbered, target=cts / "imagesTr", name="other", replaces="heart", steps=1)
    model.learn(renumbered, name="other", replaces="heart", labels=REVERSED, steps=1)
    assert model.evaluate(renumbered, labels=REVERSED, expert="other").dice > 60


@pytest.mark.parametrize(
    ("values", "named", "options"),
    [
        ([0, 0, 0, 1], {}, "--label 1=left_ventricle"),
        ([0, 1, 2, 7], {}, "--label 1=right_ventricle --label 2=myocardium --label 7=left_ventricle"),
        ([0, 2, 3, 1], {}, "--label 1=left_ventricle --label 2=right_ventricle --label 3=myocardium"),
        ([0, 3, 2, 1], {1: "left_ventricle"}, "--label 2=myocardium --label 3=right_ventricle"),
    ],
    ids=["one structure", "another value", "rotated", "partly named"],
)
def test_evaluate_finds_any_other_numbering(values, named, options, heart_model, new_hearts, tmp_path):
    data = _unnamed(new_hearts, tmp_path, lambda image, labels: (image, np.choose(labels, values)))
    with pytest.raises(GraftsegError, match=f"add: {options}$"):
        heart_model.evaluate(data, labels=named)


def test_the_report_and_a_folder_of_masks_get_the_same_check(heart_model, renumbered, new_moles, tmp_path):
    with pytest.raises(GraftsegError, match=OPTIONS):
        heart_model.report(tmp_path / "report.html", renumbered)
    heart_model.report(tmp_path / "report.html", [renumbered, new_moles], labels=REVERSED)
    dice = heart_model.evaluate(renumbered, labels=REVERSED).dice
    assert dice > 75 and re.search(rf"\b{dice:.1f}\b", (tmp_path / "report.html").read_text())
    heart_model.predict_files(renumbered / "imagesTr", tmp_path / "masks")
    with pytest.raises(GraftsegError, match=OPTIONS):
        graftseg.evaluate_masks(tmp_path / "masks", renumbered, quiet=True)
    assert graftseg.evaluate_masks(tmp_path / "masks", renumbered, labels=REVERSED, quiet=True).dice == dice


def test_poor_predictions_and_labels_that_the_user_named_stop_nothing(
    heart_model, new_hearts, cts, renumbered, tmp_path
):
    inverted = _unnamed(new_hearts, tmp_path / "inverted", lambda image, labels: (image.max() - image, labels))
    other_modality = _unnamed(cts, tmp_path / "ct", lambda image, labels: (image, labels))
    assert heart_model.evaluate(inverted, expert="heart").dice < 50
    assert len(heart_model.evaluate(other_modality, expert="heart").structures) == 3
    assert heart_model.evaluate(renumbered, labels={value: name for name, value in HEART.items()}).dice < 50
