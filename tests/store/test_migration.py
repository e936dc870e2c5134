"""Records of old formats are brought up to date as they are read, from a model or a `.graft` alike."""

import json
import shutil
from pathlib import Path

import pytest

from graftseg import Model, ModelError
from graftseg.sharing.graft import unpack
from graftseg.store.folder import Snapshot
from graftseg.store.migration import migrate_record, migrate_tensors
from graftseg.store.records import FORMAT, Expert

FIXTURES = Path(__file__).parents[1] / "fixtures"
GRAFT = FIXTURES / "graft-1/tumour.graft"


@pytest.fixture
def record():
    """The JSON of a format-4 expert, with a second structure that has no prior."""
    fields = json.loads(next(FIXTURES.glob("format-4/model/experts/*.json")).read_bytes())
    (liver,) = fields["structures"]
    return fields | {"structures": [liver, liver | {"name": "spleen", "value": 2, "prior": None}]}


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_an_old_expert_keeps_its_takeover_margin_and_its_labelled_structures(number):
    for expert in Snapshot.open(FIXTURES / f"format-{number}/model").experts:
        assert (expert.format, expert.takeover_margin) == (number, 0.8)
        assert all(structure.is_labelled for structure in expert.structures)


def test_an_old_structure_is_unlabelled_if_it_lacks_a_prior_that_the_others_have(record):
    assert [each.is_labelled for each in Expert.model_validate(migrate_record(record)).structures] == [True, False]


def test_a_record_of_the_current_format_is_left_alone(record):
    current = record | {"format": FORMAT}
    assert migrate_record(current) == current
    assert Expert.model_validate(current).takeover_margin == 1


def test_a_released_graft_is_migrated_and_is_stored_with_the_migrated_values(tmp_path):
    Model(tmp_path, quiet=True).import_expert(GRAFT)
    read, stored = unpack(GRAFT).index.experts, Snapshot.open(tmp_path).experts
    assert all(expert.format < 5 for expert in read) and [expert.format for expert in stored] == [FORMAT] * 2
    for expert in (*read, *stored):
        assert expert.takeover_margin == 0.8 and all(structure.is_labelled for structure in expert.structures)


def test_old_tensors_get_their_current_names():
    assert migrate_tensors({"colours": 1, "gate.text": 2}) == {"channel_projection": 1, "gate.text": 2}


def test_a_model_of_a_later_release_asks_for_an_upgrade(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-4/model", tmp_path / "model")
    (folder / "model.json").write_text(json.dumps({"format": FORMAT + 1, "unknown": 1}))
    with pytest.raises(ModelError, match=rf"model\.json: format {FORMAT + 1} is newer .* Upgrade graftseg"):
        Snapshot.open(folder)


def test_a_released_record_opens_however_large_its_lengths_are():
    """A header in micrometres gave such a plan."""
    record = next((Path(__file__).parents[1] / "fixtures" / "format-4" / "model" / "experts").glob("*.json"))
    fields = json.loads(record.read_bytes())
    fields["plan"]["view"] |= {"pixel_mm": 250, "context_mm": [-1250, 0, 1250], "step_mm": 1250, "smoothing_mm": 2000}
    assert Expert.model_validate(migrate_record(fields)).plan.is_within_limits
