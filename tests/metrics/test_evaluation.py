import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest

from graftseg.metrics import Evaluation, Score, StructureSummary, score

FOUND = Score("a", "liver", 90.0, 2.0, 1.0, 80.0, 100, 110, "mm")
EVALUATION = Evaluation(
    scores=(
        FOUND,
        Score("a", "gallbladder", None, None, None, None, 7, 0, "mm"),
        Score("a", "tumour", None, None, None, None, 5, 0, "mm"),
        Score("b", "liver", 60.0, 6.0, 3.0, 40.0, 90, 120, "mm"),
        Score("b", "gallbladder", 80.0, 10.0, 4.0, 70.0, 20, 20, "mm"),
        Score("b", "tumour", None, None, None, None, 4, 0, "mm"),
        Score("c", "liver", 0.0, None, None, 0.0, 0, 130, "mm"),
        Score("c", "gallbladder", None, None, None, None, 0, 0, "mm"),
    ),
    failures={"c": "unrecognized", "d": "unreadable"},
    tolerance_mm=1.5,
)


def rows(evaluation: Evaluation) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(evaluation.to_csv(), newline="")))


def test_a_miss_lowers_dice_and_is_counted_beside_the_distances() -> None:
    assert EVALUATION.structures[0] == StructureSummary("liver", 3, 50, 4, 2, 40, "mm", 1, 0, 0)


def test_an_absent_structure_is_left_out_and_its_false_positives_reported() -> None:
    assert EVALUATION.structures[1:] == (
        StructureSummary("gallbladder", 1, 80, 10, 4, 70, "mm", 0, 1, 7),
        StructureSummary("tumour", 0, None, None, None, None, "mm", 0, 2, 9),
    )


def test_means_run_over_cases_and_then_structures() -> None:
    assert (EVALUATION.dice, EVALUATION.hd95, EVALUATION.asd, EVALUATION.surface_dice) == (65, 7, 3, 55)


def test_nothing_to_average_gives_none() -> None:
    empty = Evaluation(scores=())
    assert (empty.dice, empty.hd95, empty.asd, empty.surface_dice, empty.unit) == (None,) * 5
    assert empty.structures == ()
    assert rows(empty) == []


def test_millimetres_and_pixels_are_never_averaged_together() -> None:
    (liver,) = Evaluation((FOUND, replace(FOUND, case="b", unit="px"))).structures
    assert (liver.dice, liver.hd95, liver.asd, liver.unit) == (90, None, None, None)

    mixed = Evaluation((FOUND, replace(FOUND, structure="lesion", hd95=8.0, unit="px")))
    assert [(summary.hd95, summary.unit) for summary in mixed.structures] == [(2, "mm"), (8, "px")]
    assert (mixed.dice, mixed.hd95, mixed.asd, mixed.unit) == (90, None, None, None)


def test_a_case_without_distances_does_not_mix_the_units() -> None:
    evaluation = Evaluation((FOUND, Score("b", "liver", None, None, None, None, 0, 0, "px")))
    assert (evaluation.hd95, evaluation.unit) == (2, "mm")


def test_json_holds_means_structures_cases_and_failures() -> None:
    found = EVALUATION.to_dict()
    assert [StructureSummary(**entry) for entry in found.pop("structures")] == list(EVALUATION.structures)
    assert [Score(**entry) for entry in found.pop("cases")] == list(EVALUATION.scores)
    assert found == {
        "dice": 65,
        "hd95": 7,
        "asd": 3,
        "surface_dice": 55,
        "unit": "mm",
        "missed": 1,
        "tolerance_mm": 1.5,
        "failures": {"c": "unrecognized", "d": "unreadable"},
    }


def test_scores_of_full_and_empty_masks_survive_strict_json() -> None:
    masks = np.ones((2, 3, 3), bool), np.zeros((2, 3, 3), bool)
    scores = tuple(score("a", "liver", predicted, truth, None) for predicted in masks for truth in masks)
    found = Evaluation(scores).to_dict()
    assert json.loads(json.dumps(found, allow_nan=False)) == found


def test_csv_has_a_row_per_score_and_shows_every_failure() -> None:
    lines = EVALUATION.to_csv().splitlines()
    assert len(lines) == 1 + 8 + 1
    assert lines[0] == ("case,structure,dice,hd95,asd,surface_dice,predicted_voxels,reference_voxels,unit,failure")
    assert lines[1] == '"a","liver",90.0,2.0,1.0,80.0,100,110,"mm",""'
    assert lines[7] == '"c","liver",0.0,"","",0.0,0,130,"mm","unrecognized"'
    assert lines[9] == '"d","","","","","","","","","unreadable"'


@pytest.mark.parametrize("text", ["=cmd()", "-1+2", "+1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_csv_never_turns_text_into_a_formula(text: str) -> None:
    evaluation = Evaluation((replace(FOUND, case=text, structure=text),), failures={text: text})
    (row,) = rows(evaluation)
    assert row["case"] == row["structure"] == row["failure"] == f"'{text}"
    assert evaluation.to_dict()["cases"][0]["case"] == text


@pytest.mark.parametrize("text", ["a-1", 'a,"b"', "a\n=1", "a\r=1", "a;=1", "Gefäß"])
def test_csv_keeps_other_text_whole_and_unchanged(text: str) -> None:
    (row,) = rows(Evaluation((replace(FOUND, case=text),)))
    assert row["case"] == text
