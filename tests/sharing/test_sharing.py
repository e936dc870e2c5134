"""Exporting, importing and forgetting experts. Most cases use the stored models, whose small networks take no time.

`fixtures/graft-1` holds the expert `tumour` of `format-2`, as a release exported it. It is never made again.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from graftseg import GraftsegError, Model
from graftseg.cli import main
from graftseg.metrics import dice
from graftseg.runtime.progress import Progress
from graftseg.scans import read_scan
from graftseg.sharing import backbones, graft, import_file
from graftseg.sharing.lineage import dependencies, without
from graftseg.store.folder import Snapshot
from graftseg.store.records import family_hosts, family_parents
from graftseg.store.writing import writing

FIXTURES = Path(__file__).parents[1] / "fixtures"
HEART, LIVER = FIXTURES / "format-1/scans/heart.nii.gz", FIXTURES / "format-2/scans/liver.nii.gz"
GATED_HEART = FIXTURES / "format-2/scans/heart.nii.gz"


def stored(number):
    return Model(FIXTURES / f"format-{number}/model", quiet=True)


def records(model):
    return {expert.name: expert for expert in Snapshot.open(model.folder).experts}


@pytest.fixture
def copy(tmp_path):
    return lambda number: Model(shutil.copytree(stored(number).folder, tmp_path / f"copy-{number}"), quiet=True)


@pytest.fixture
def away(tmp_path):
    return Model(tmp_path / "away", quiet=True)


@pytest.fixture
def exported(tmp_path):
    def export(home, name, **options):
        (tmp_path / f"{name}.graft").unlink(missing_ok=True)
        (stored(home) if isinstance(home, int) else home).export(name, tmp_path / f"{name}.graft", **options)
        return tmp_path / f"{name}.graft"

    return export


def rewritten(path, record=None, weights=None, members=None):
    """The file with its last expert's record or weights changed and its checksums made good, or its members changed."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(files["graft.json"])
    expert = index["experts"][-1]
    for key, value in (record or {}).items():
        *outer, last = (int(part) if part.isdigit() else part for part in key.split("."))
        target = expert
        for part in outer:
            target = target[part]
        target[last] = value
    if weights:
        tensors = load(files[expert["weights"]["path"]]) | weights
        content = files[expert["weights"]["path"]] = save({k: v for k, v in tensors.items() if v is not None})
        expert["weights"] |= {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
    files["graft.json"] = json.dumps(index)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members(files) if members else files).items():
            archive.writestr(name, content)
    return path


def variant(path, number=0, **record):
    """Another expert, much like the one in the file."""
    return rewritten(path, record, {"decoder.downs.0.norm.num_batches_tracked": torch.tensor(10**6 + number)})


def extend(model, path, extends):
    with writing(model.folder) as writer:
        return import_file(path, None, writer, Progress(quiet=True), extends)


def test_a_default_expert_exports_to_5_mb_and_gives_the_masks_that_it_gave(heart_model, heart_scan, away, exported):
    path = exported(heart_model, "heart")
    assert path.stat().st_size <= 5e6
    assert b"heart_100" not in path.read_bytes() and str(heart_model.folder.parent).encode() not in path.read_bytes()
    card = away.import_expert(path).card
    assert [each["name"] for each in card["structures"]] == ["right_ventricle", "myocardium", "left_ventricle"]
    assert (card["modality"], card["backbone"]["name"]) == ("volumes other than CT", "facebook/dinov2-small")
    assert records(away)["heart"] == records(heart_model)["heart"]
    assert np.array_equal(away.predict(heart_scan).mask, heart_model.predict(heart_scan).mask)


def test_the_backbone_comes_from_the_model_if_it_can_and_is_checked_if_not(
    heart_model, model, away, exported, monkeypatch
):
    path, other = variant(exported(heart_model, "heart")), Snapshot.open(stored(1).folder)
    wrong = other.experts[0].acceptance.encoder
    monkeypatch.setattr(
        backbones, "fetch", lambda _: backbones.Pretrained(wrong.architecture, load(other.read(wrong.weights)))
    )
    with pytest.raises(GraftsegError, match="dinov2-small is not the one that it was trained on"):
        away.import_expert(path)
    assert not away.folder.exists()
    model.import_expert(path)
    assert len(list(model.folder.glob("backbones/*"))) == 1


@pytest.mark.parametrize(
    ("number", "name", "scan", "added"),
    [
        (1, "cavity", "heart.nii.gz", ("heart", "cavity")),
        (1, "mole", "mole.png", ("mole",)),
        (2, "tumour", "liver.nii.gz", ("liver", "tumour")),
        (2, "right", "heart.nii.gz", ("left", "right")),
        (3, "ct", "ct.nii.gz", ("ct",)),
        (3, "mole", "mole.jpg", ("mole",)),
    ],
)
def test_an_expert_of_every_format_routes_and_segments_as_before_its_export(number, name, scan, added, away, exported):
    scan = FIXTURES / f"format-{number}/scans" / scan
    assert away.import_expert(exported(number, name)).added == added
    here, home = away.predict(scan), stored(number).predict(scan)
    assert (here.experts, here.labels, here.parents) == (home.experts, home.labels, home.parents)
    assert home.mask.any() and np.array_equal(here.mask, home.mask)


def test_a_released_file_opens(away, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # the masks are too small to bear bf16's rounding
    assert away.import_expert(FIXTURES / "graft-1/tumour.graft").card["licence"] == "Apache-2.0"
    mask, expected = away.predict(LIVER).voxels, read_scan(FIXTURES / "format-2/masks/liver.nii.gz").pixels[0]
    assert min(dice(mask == value, expected == value) for value in (1, 2)) >= 99.5


def test_importing_twice_changes_nothing(copy, exported, contents):
    model = copy(3)
    model.import_expert(exported(1, "mole"), name="naevus")
    before, again = contents(model.folder), model.import_expert(exported(1, "mole"))
    assert (again.name, again.added) == ("naevus", ()) and contents(model.folder) == before


def test_a_taken_name_gets_a_number_and_a_family_of_its_own(copy, exported):
    model, path = copy(3), exported(1, "cavity")
    with pytest.raises(GraftsegError, match="already has an expert 'CT'"):
        model.import_expert(path, name="CT")
    assert "The name 'heart' is taken, so that expert is 'heart-2' here." in model.import_expert(path).notes
    assert (records(model)["cavity"].family, records(model)["cavity"].stacks_on) == ("heart-2", ("heart-2",))
    assert np.array_equal(model.predict(HEART, expert="cavity").mask, stored(1).predict(HEART, expert="cavity").mask)


def test_an_expert_joins_the_dependency_that_came_before_it(away, exported):
    away.import_expert(exported(1, "heart"), name="organ")
    assert away.import_expert(exported(1, "cavity")).added == ("cavity",)
    assert np.array_equal(away.predict(HEART).mask, stored(1).predict(HEART).mask)


def test_an_imported_expert_never_joins_an_old_gate(away, exported):
    away.import_expert(exported(2, "left"))
    before = away.predict(GATED_HEART).mask
    assert away.import_expert(exported(2, "right")).added == ("left-2", "right")
    assert np.array_equal(away.predict(GATED_HEART).mask, before)
    assert np.array_equal(*(each.predict(GATED_HEART, expert="right").mask for each in (away, stored(2))))


def test_an_older_family_keeps_its_scans_and_the_user_is_told(copy, exported):
    model = copy(1)
    imported = model.import_expert(variant(exported(1, "heart"), **{"structures.0.name": "muscle"}))
    assert re.match(r"Family 'heart' is older, and would accept about .*--extends heart", imported.notes[-1])
    assert model.predict(HEART).experts == ("heart", "cavity")
    assert not any("is older" in note for note in model.import_expert(exported(2, "liver")).notes)


def test_a_replacement_takes_nothing_over_where_it_is_imported(copy, away, exported):
    home = copy(1)
    away.import_expert(exported(home, "heart"))
    home.import_expert(variant(exported(home, "heart")), name="better")
    with writing(home.folder) as writer:
        writer.keep_only(
            [*writer.model.experts[:-1], records(home)["better"].replace(family="heart", replaces="heart")]
        )
    assert home.predict(HEART).experts == ("better", "cavity")
    extend(away, exported(home, "better"), "heart")
    assert away.predict(HEART).experts == ("heart",)


def test_joining_a_family_takes_its_spelling_and_a_free_label_and_keeps_its_voxels(copy, exported):
    model = copy(1)
    before = model.predict(HEART).mask
    imported = extend(model, variant(exported(3, "heart")), "cavity")
    assert "In this family's maps, blood is 3 (it was 1)." in imported.notes
    extend(model, variant(exported(3, "heart"), 1, **{"structures.0.name": "Ca vity"}), "heart")
    after = model.predict(HEART)
    assert after.labels == {1: "heart", 2: "cavity", 3: "blood"}
    assert np.array_equal(after.mask[before > 0], before[before > 0])


def test_joining_is_refused_where_it_would_change_the_familys_maps(copy, exported):
    model = copy(1)
    with pytest.raises(GraftsegError, match="cannot join family 'heart', since it takes colour 2D images"):
        extend(model, exported(3, "mole"), "heart")
    with pytest.raises(GraftsegError, match="it has 'heart' inside 'cavity'"):
        extend(model, variant(exported(1, "heart"), parents={"heart": "cavity"}), "heart")


def test_a_licence_stays_with_the_expert(away, exported, tmp_path):
    away.import_expert(exported(1, "cavity", licence="CC-BY-NC-4.0"))
    card = away.export("cavity", tmp_path / "on.graft")
    assert card["licence"] == card["depends_on"][0]["licence"] == "CC-BY-NC-4.0"
    with pytest.raises(GraftsegError, match="stays on its card"):
        away.export("cavity", tmp_path / "on.graft", licence="MIT")


def _last(change):
    return lambda files: files | {list(files)[-1]: change(list(files.values())[-1])}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"members": _last(lambda content: content[:-1] + bytes([content[-1] ^ 1]))}, "fails its checksum"),
        ({"members": _last(lambda content: content + b" ")}, "wrong size"),
        ({"members": lambda files: files | {"../run.py": b"1"}}, "run.py"),
        ({"members": lambda files: {"a.json": b"1"}}, "no graft.json"),
        ({"members": lambda files: files | {"graft.json": b"[]"}}, "cannot be understood"),
        ({"members": lambda files: files | {"graft.json": b'{"format": 99}'}}, "Upgrade graftseg"),
        ({"record": {"format": 99}}, "Upgrade graftseg"),
        ({"record": {"weights.path": "../model.json"}}, "weights.path"),
        ({"record": {"weights.size": 2**30}}, "over the limit"),
        (
            {"record": {"backbone.architecture.blocks": 10**9}},
            "architecture.blocks': Input should be less than or equal to 64",
        ),
        ({"record": {"format": 0}}, "format': Input should be greater than or equal to 1"),
        ({"record": {"structures": []}}, "structures': Tuple should have at least 1 item"),
        ({"record": {"training.validation_dice": {"\x1b[2J": 1}}}, "control characters"),
        ({"record": {"name": " "}}, "cannot name an expert"),
        ({"record": {"licence": "\x1b[2J"}}, "control characters"),
        ({"record": {"stacks_on": ["ct"]}}, "not before it"),
        ({"record": {"replaces": "ct"}}, "not before it"),
        ({"record": {"parents": {"mole": "mole"}}}, "inside itself"),
        ({"record": {"structures.0.value": 0}}, "label values"),
        ({"record": {"acceptance.threshold": 0}}, "acceptance.threshold': Input should be greater than 0"),
        ({"record": {"acceptance.threshold": 1e9}}, "every scan"),
        (
            {"record": {"plan.view.locating": {"gap_mm": 9, "window_px": 32, "zoom": 1e7}}},
            "zoom': Input should be less",
        ),
        ({"record": {"plan.view.side_px": 1e9}}, "side_px': Input should be less than or equal to 8192"),
        ({"record": {"backbone.architecture.heads": 7}}, "two shapes|not the one"),
        ({"record": {"recipe.decoder.widths": [10**6] * 4}}, "of shape"),
        ({"weights": {"colours": None}}, "channel_projection is missing"),
        ({"weights": {"extra": torch.zeros(1)}}, "extra is unexpected"),
        ({"weights": {"colours": torch.zeros(3, 4)}}, "channel_projection is .* of shape"),
        ({"weights": {"colours": torch.full((3, 3), torch.nan)}}, "channel_projection is not finite"),
        ({"weights": {"decoder.downs.0.norm.running_var": torch.full((8,), -1.0)}}, "output is not finite"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(change, cause, copy, exported, contents):
    model, path = copy(3), rewritten(exported(1, "mole"), **change)
    before = contents(model.folder)
    with pytest.raises(GraftsegError, match=f"mole.graft: .*({cause})"):
        model.import_expert(path)
    assert contents(model.folder) == before


def test_what_is_too_large_or_cut_short_is_refused_unread(away, exported, tmp_path, monkeypatch):
    path = exported(1, "mole")
    with zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("graft.json", bytes(10**6))
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-100])
    monkeypatch.setattr(zipfile.ZipFile, "read", None)
    monkeypatch.setattr(graft, "MAX_FILE_BYTES", path.stat().st_size - 1)
    causes = {"packed": "more than its own size", "cut": "not a zip", "none": "no such", path.name: "over the limit"}
    for name, cause in causes.items():
        with pytest.raises(GraftsegError, match=cause):
            away.import_expert(tmp_path / name)
    assert not away.folder.exists()


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [("copy-1/model.json", {}, "inside the model"), ("a.onnx", {}, "--format onnx"), ("a", {"format": "pt"}, "Choose")],
)
def test_an_export_that_would_mislead_or_harm_is_refused(out, options, cause, copy, tmp_path):
    with pytest.raises(GraftsegError, match=cause):
        copy(1).export("mole", tmp_path / out, **options)


def test_forgetting_undoes_an_import_to_the_byte(away, exported, contents):
    away.import_expert(exported(1, "heart"))
    before = contents(away.folder)
    away.import_expert(exported(3, "mole"))
    away.forget("MOLE")
    assert contents(away.folder) == before
    away.forget("heart")
    assert not contents(away.folder)


def test_forgetting_names_those_that_depend_on_it(copy, contents):
    model = copy(2)
    before = contents(model.folder)
    for name, dependant in {"liver": "tumour", "left": "right"}.items():
        with pytest.raises(GraftsegError, match=f"Forget these first, in this order: '{dependant}'"):
            model.forget(name)
    assert contents(model.folder) == before
    liver, tumour = list(records(model).values())[:2]
    only_auxiliary = tumour.replace(stacks_on=())
    assert dependencies(only_auxiliary, [liver, only_auxiliary]) == [liver]


def test_forgetting_names_those_that_started_from_it_and_leaves_their_masks(copy):
    model, scan = copy(3), FIXTURES / "format-3/scans/ct.nii.gz"
    before = model.predict(scan).mask
    assert model.forget("heart").heirs == ("ct",)
    assert np.array_equal(Model(model.folder).predict(scan).mask, before)
    assert not any(b'"heart"' in path.read_bytes() or "heart" in path.name for path in model.folder.rglob("*.*"))


def test_forgetting_undoes_a_replacement_and_leaves_the_others_in_their_order(away, exported):
    away.import_expert(exported(1, "heart"))
    with writing(away.folder) as writer:
        writer.commit(*(writer.model.experts[0].replace(name=name, replaces="heart") for name in "abc"))
    serving = [away.predict(HEART).experts]
    for name in ("c", "heart", "b"):
        away.forget(name)
        serving.append(away.predict(HEART).experts)
    assert serving == [("c",), ("b",), ("b",), ("a",)]
    assert [family["name"] for family in away.info()["families"]] == ["a"]


def test_what_lay_in_a_forgotten_structure_lies_in_what_was_around_it():
    base = records(stored(1))["heart"]

    def expert(name, **nesting):
        return base.replace(name=name, structures=(base.structures[0].replace(name=name),), **nesting)

    family = [
        expert("left"),
        expert("right"),
        expert("nodule", hosts={"nodule": ("left", "right")}),
        expert("core", parents={"core": "nodule"}),
        expert("speck", parents={"speck": "core"}),
    ]
    assert family_parents(without(family[3], family)) == {"speck": "nodule"}
    assert family_hosts(without(family[2], family)) == {"core": ("left", "right")}
    assert family_hosts(without(family[0], family)) == {"nodule": ("right",)}


def test_a_file_that_cannot_be_deleted_is_named(copy, monkeypatch):
    model, unlink = copy(1), Path.unlink
    weights = model.folder / records(model)["mole"].weights.path

    def refuse(path, **options):
        if path == weights:
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse)
    assert model.forget("mole").undeleted == (weights,)


def test_the_manuals_commands_succeed(tmp_path, monkeypatch, capsys):
    shutil.copytree(stored(1).folder, tmp_path / "clinic")
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/sharing.md").read_text()
    for line in (line for line in page.splitlines() if line.startswith("graftseg ")):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as stopped:
            main()
        assert stopped.value.code == 0, line
    printed = capsys.readouterr().out
    assert printed.count("licence: CC-BY-4.0") == 2 and "starts family 'heart'" in printed and "Forgot" in printed
    assert (tmp_path / "heart.onnx.json").is_file()


def test_exporting_and_forgetting_need_no_torch(copy, tmp_path):
    code = "import sys, graftseg; m = graftseg.Model(sys.argv[1]); m.export('mole', sys.argv[2]); m.forget('mole')"
    command = [sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)", copy(1).folder, tmp_path / "a.graft"]
    assert subprocess.run(command).returncode == 0


def test_export_overwrites_only_an_earlier_export(tmp_path):
    model, scan = Model(FIXTURES / "format-4/model"), tmp_path / "scan.nii.gz"
    scan.write_bytes(b"voxels")
    with pytest.raises(GraftsegError, match="would be overwritten"):
        model.export("liver", scan)
    assert scan.read_bytes() == b"voxels"
    assert model.export("liver", tmp_path / "a.graft") == model.export("liver", tmp_path / "a.graft")
