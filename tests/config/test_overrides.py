import json
import sys
from pathlib import Path

import numpy as np
import pytest

from graftseg import GraftsegError, Model
from graftseg.cli import main
from graftseg.config.overrides import Overrides


def _for_learning(**settings):
    return Overrides.for_training(settings, has_labelled=True, has_unlabelled=False).values


def test_a_key_is_found_by_its_ending_or_by_its_stored_name():
    assert _for_learning(mirror="false", threshold="0.3") == {
        "augmentation.mirror": False,
        "postprocessing.threshold": 0.3,
    }
    stored = {"plan.view.pixel_mm": 2, "locating": "none", "updates.rank": "4", "decay": "none"}
    assert _for_learning(**stored) == {
        "preprocessing.pixel_mm": 2,
        "inference.roi": None,
        "updates.rank": 4,
        "schedule.decay": "none",
    }
    assert _for_learning(flips="[[], [-1]]") == {"inference.flips": ((), (-1,))}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"miror": "false"}, "no such key. The nearest are: augmentation.mirror"),
        ({"pixel_size": 2}, "nearest are: .*preprocessing.pixel_mm"),
        ({"least_quality": 0.1}, "no such key"),
        ({"steps": 3}, "no such key"),
        ({"threshold": "1.5"}, "threshold=1.5: .*less than 1"),
        ({"pixel_mm": "inf"}, "finite"),
        ({"pixel_mm": "1,5"}, "valid number"),
        ({"crop_px": 100}, "multiple of 16"),
        ({"mirror": "maybe"}, "boolean"),
        ({"mirror": True, "augmentation.mirror": False}, "same key"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_scan_is_read(settings, message, tmp_path):
    with pytest.raises(GraftsegError, match=message):
        Model(tmp_path / "model").learn(tmp_path / "no data", name="heart", steps=1, settings=settings)
    assert not (tmp_path / "model").exists()


def test_overrides_come_before_the_rules_that_depend_on_them(hearts, moles, tmp_path):
    model = Model(tmp_path / "model", quiet=True)
    usual, coarse = (model.plan(hearts, steps=9, settings=each) for each in ({}, {"pixel_mm": 6}))
    assert coarse["preprocessing.pixel_mm"] == 6 and coarse["crop_px"] < usual["crop_px"]
    assert len(coarse["preprocessing.context_mm"]) > len(usual["preprocessing.context_mm"])
    usual, unmirrored = (model.plan(moles, steps=9, settings=each) for each in ({}, {"mirror": False}))
    assert len(usual["inference.flips"]) > 1 and unmirrored["inference.flips"] == [[]]
    with pytest.raises(GraftsegError, match="does not apply to 2D images"):
        model.plan(moles, steps=9, settings={"pixel_mm": 2})


def test_a_dry_run_stores_nothing_and_prints_keys_that_can_all_be_set(hearts, tmp_path, monkeypatch, capsys):
    def dry_run(*options):
        monkeypatch.setattr(
            sys,
            "argv",
            ["graftseg", "learn", str(tmp_path / "model"), str(hearts), "--steps", "9", "--dry-run", *options],
        )
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == 0
        return capsys.readouterr().out.splitlines()

    lines = dry_run()
    assert "postprocessing.threshold = 0.5" in lines and "updates.rank = 8" in lines
    assert dry_run(*(f"--set={line}" for line in lines)) == lines
    assert not (tmp_path / "model").exists()


def test_settings_are_stored_with_the_expert(moles, tmp_path):
    model = Model(tmp_path / "model", quiet=True)
    model.learn(moles, name="mole", steps=1, settings={"mirror": False, "side_px": 48, "threshold": 0.3, "rank": 2})
    (expert,) = json.loads(json.dumps(model.info()))["experts"]
    assert (expert["plan"]["view"]["side_px"], expert["plan"]["view"]["threshold"]) == (48, 0.3)
    assert expert["recipe"]["updates"]["rank"] == 2 and not expert["plan"]["augmentation"]["mirror"]
    for settings in ({"rank": 4}, {"decoder_layers": 3}):
        with pytest.raises(GraftsegError, match="starts from the weights of 'mole'"):
            model.learn(moles, replaces="mole", steps=1, settings=settings)


def test_prediction_takes_its_own_keys_for_that_call_alone(clinic, heart_scan, new_moles):
    usual = clinic.predict(heart_scan, probabilities=True)
    strict, generous = (clinic.predict(heart_scan, settings={"threshold": each}).mask for each in (0.9, 0.1))
    assert np.count_nonzero(strict) < np.count_nonzero(usual.mask) < np.count_nonzero(generous)
    assert np.array_equal(clinic.predict(heart_scan).mask, usual.mask)
    mole = next((new_moles / "images").iterdir())
    mirrored, plain = (
        clinic.predict(mole, probabilities=True, settings=each) for each in ({"pixel_mm": 3}, {"mirror": False})
    )
    assert np.array_equal(mirrored.mask, clinic.predict(mole).mask)  # a pixel size is for volumes
    assert not np.array_equal(mirrored.probability("mole"), plain.probability("mole"))
    with pytest.raises(GraftsegError, match="no such key"):
        clinic.predict(heart_scan, settings={"learning_rate": 0.1})


def test_a_finished_mask_is_kept_only_under_the_same_settings(heart_model, heart_scan, tmp_path):
    def predict(**settings):
        (outcome,) = heart_model.predict_files(heart_scan, tmp_path, settings=settings)
        return outcome.sha256, (tmp_path / outcome.output).stat().st_mtime_ns

    usual, changed = predict(), predict(threshold=0.1)
    assert changed[0] != usual[0]
    assert predict(**{"postprocessing.threshold": "0.1"}) == changed
    assert predict()[0] == usual[0]


def test_a_prediction_key_goes_to_the_experts_that_it_suits_and_is_refused_if_it_suits_none(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "format-2"
    model, scan = Model(fixture / "model", quiet=True), fixture / "scans" / "liver.nii.gz"
    assert model.predict(scan, settings={"normalising_organ": "liver"}).status == "ok"
    for settings in ({"normalising_organ": "lung"}, {"side_px": 64}):
        with pytest.raises(GraftsegError, match="no effect on any expert"):
            model.predict(scan, settings=settings)
    with pytest.raises(GraftsegError, match="limits are"):
        model.predict(scan, settings={"smoothing_mm": 1e9})


def test_the_targets_reading_keys_are_found_when_adapting():
    assert Overrides.for_training({"unlabelled_frames": 1}, True, True).values == {
        "adaptation.reading.unlabelled_frames": 1
    }
    assert Overrides.for_training({"reading_share": 0.5}, False, True).values == {
        "adaptation.reading.reading_share": 0.5
    }


def test_a_dry_run_takes_the_name_into_account(moles, tmp_path):
    model = Model(tmp_path / "model", quiet=True)
    assert [model.plan(moles, name=name, steps=1)["augmentation.mirror"] for name in ("mole", "left_mole")] == [
        True,
        False,
    ]


def test_an_expert_that_accepts_nearly_everything_can_still_be_imported(moles, tmp_path):
    model = Model(tmp_path / "model", quiet=True)
    model.learn(moles, name="mole", steps=1, settings={"distance_scale": 9})
    model.export("mole", tmp_path / "mole.graft")
    assert Model(tmp_path / "other", quiet=True).import_expert(tmp_path / "mole.graft").added == ("mole",)


def test_no_case_is_held_out_if_the_settings_say_so(moles, tmp_path):
    model = Model(tmp_path / "model", quiet=True)
    assert model.learn(moles, name="mole", steps=1, settings={"most_held_out": 0}).training.held_out_cases == 0
