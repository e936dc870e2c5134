"""These tests use the small stored models: format 3 has two adaptations, and format 2 has two families that grew."""

import gc
import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect, sync_playwright
from scipy.spatial.distance import cdist
from variants import derive, voxels, write_livers

from graftseg import GraftsegError, Model
from graftseg.inference.predictor import Predictor
from graftseg.postprocessing import steps as postprocessing
from graftseg.rendering.slices import ScanSlices
from graftseg.report import analysis, viewer_slices, writing
from graftseg.report.tsne import tsne
from graftseg.scans import Scan
from graftseg.store.folder import Snapshot

ADAPTED, GROWN = (Path(__file__).parents[1] / "fixtures" / name / "model" for name in ("format-3", "format-2"))
MARKUP = '</script><img id="injected" src="x.png">{{ 7 }}&amp; 肝'
FILE_MARKUP = "<img id=injected src=x.png>"
QUIET_BROWSER = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def _blood(image, labels):
    return image, labels % 2


@pytest.fixture
def content_of(monkeypatch, tmp_path):
    """Return a function that writes a report and returns its content."""

    def write(model, *data):
        seen, render = [], writing.render
        monkeypatch.setattr(writing, "render", lambda *given: seen.append(given[1]) or render(*given))
        Model(model, quiet=True).report(tmp_path / "report.html", data)
        return seen[-1]

    return write


def test_a_model_alone_needs_no_torch_and_shows_no_pixel(tmp_path):
    out = tmp_path / "new" / "report.html"
    code = "import sys, graftseg; graftseg.Model(sys.argv[1]).report(sys.argv[2]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, ADAPTED, out], check=True)
    page = out.read_text()
    assert "<script" not in page and "data:image" not in page
    assert page.count("Loss, by step") == 3 and "Dice <b>87.1" in page and "adapted: doubtful" in page


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("scan.nii.gz", "ends in .html"),
        ("model/report.html", "inside the model"),
        ("folder.html", "is a folder"),
        ("scan.nii.gz/report.html", "cannot be written"),
        ("link.html", "overwrite this input"),
    ],
)
def test_a_bad_output_path_is_refused_before_any_work(out, message, tmp_path, heart_scan, contents, monkeypatch):
    model = Model(shutil.copytree(ADAPTED, tmp_path / "model"))
    (tmp_path / "link.html").symlink_to(scan := shutil.copy(heart_scan, tmp_path / "scan.nii.gz"))
    (tmp_path / "folder.html").mkdir()
    before = contents(tmp_path)
    monkeypatch.delattr(analysis, "analyse")
    with pytest.raises(GraftsegError, match=message):
        model.report(tmp_path / out, scan)
    assert contents(tmp_path) == before


def test_a_report_that_fails_leaves_the_old_one(tmp_path, heart_scan, contents):
    (tmp_path / "report.html").write_text("old")
    with pytest.raises(GraftsegError, match="no such file"):
        Model(ADAPTED).report(tmp_path / "report.html", [heart_scan, tmp_path / "missing"])
    assert contents(tmp_path) == {Path("report.html"): b"old"}


def test_each_step_scores_as_that_model_would_and_only_new_masks_are_predicted(content_of, tmp_path, monkeypatch):
    livers, counts, predict = write_livers(tmp_path / "livers", 2, seed=1), [], Predictor.predict
    whole = Model(GROWN, quiet=True).evaluate(livers)
    first = Model(shutil.copytree(GROWN, tmp_path / "first"), quiet=True)
    manifest = json.loads((GROWN / "model.json").read_text())
    (first.folder / "model.json").write_text(json.dumps(manifest | {"experts": manifest["experts"][:1]}))
    liver = first.evaluate(livers).dice
    monkeypatch.setattr(Predictor, "predict", lambda p, *given: counts.append(len(p.candidates)) or predict(p, *given))
    (found,) = content_of(GROWN, livers).sets
    assert found.evaluation == whole and "Not scored" not in str(found.notes)
    assert found.dice_by_step[1:] == [whole.dice] * 3 and found.forgotten == 0
    assert found.dice_by_step[0] == pytest.approx(liver / 2, abs=2), "the tumours were not yet learned"
    assert counts == [4, 1] * 2


def test_steps_that_refuse_a_set_have_no_dice_and_a_drop_shows_as_forgotten(content_of, new_hearts, tmp_path):
    hearts = derive(new_hearts, tmp_path / "hearts", {"left_heart": 1}, lambda image, labels: (image, labels > 1))
    (found,) = content_of(GROWN, hearts).sets
    assert found.dice_by_step[:2] == [None, None] and found.dice_by_step[3] == found.evaluation.dice
    case = found.cases[0]
    steps = [None, [case.scores[0].with_dice(90)], None, [case.scores[0].with_dice(70)]]
    assert replace(found, cases=[replace(case, steps=steps)]).forgotten == 20


def test_labels_that_the_model_does_not_know_give_quality_estimates_and_say_why(content_of, new_hearts):
    (found,) = content_of(ADAPTED, new_hearts).sets
    assert not found.structures and "has none of its structures" in found.notes[0]
    assert found.quality > 0.5 and all(case.sizes["blood"] > 10 and case.unit == "ml" for case in found.cases)


def test_the_quality_estimates_describe_the_mask_that_is_shown(content_of, heart_scan, monkeypatch):
    """The network is the same each time. Only the postprocessing, which makes the shown mask, differs."""

    def estimates(change):
        monkeypatch.setattr(postprocessing, "remove_small_components", lambda labels, *_: change(labels))
        (case,) = content_of(ADAPTED, heart_scan).sets[0].cases
        return case.estimates["blood"]

    clean, spoilt = estimates(lambda _: None), estimates(lambda labels: labels[:, :14].fill(1))
    assert clean.quality > 0.5 and clean.prototype_similarity > 0.5
    assert spoilt.confidence < clean.confidence / 2 and spoilt.plausibility < 0.8 * clean.plausibility
    assert estimates(lambda labels: labels.fill(0)).quality == 0


def test_an_adaptation_without_a_baseline_expert_is_plotted_from_the_backbone(content_of, new_moles, tmp_path):
    source = shutil.copytree(new_moles, tmp_path / "source")
    for path in (source / "images").iterdir():
        ImageOps.invert(Image.open(path)).convert("L").save(path)
    assert not content_of(ADAPTED, new_moles).alignments
    alignment = content_of(ADAPTED, source, new_moles / "images").alignments["mole"]
    assert alignment.baseline is None and alignment.cases == (3, 3)
    assert alignment.before.coordinates != alignment.after.coordinates


def test_an_expert_that_learned_the_source_is_the_baseline(content_of, heart_scan, cts, monkeypatch):
    model = Snapshot.open(ADAPTED)
    heart, ct, mole = model.experts
    adaptation = ct.adaptation.replace(started_from=None, had_source=True)
    model = replace(model, experts=(heart, ct.replace(adaptation=adaptation), mole))
    monkeypatch.setattr(Snapshot, "open", lambda *_: model)
    alignment = content_of(ADAPTED, heart_scan, cts / "imagesTr" / "heart_500_0000.nii.gz").alignments["ct"]
    assert (alignment.baseline, alignment.cases) == ("heart", (1, 1))


def test_tsne_keeps_neighbours_together_and_repeats():
    groups = np.arange(150) % 5
    features = np.random.default_rng(0).normal(size=(150, 40)) + 9 * np.eye(40)[groups]
    points = tsne(features)
    assert (groups[cdist(points, points).argsort(1)[:, :20]] == groups[:, None]).all()
    assert np.array_equal(points, tsne(features)) and (points.min(), points.max()) == pytest.approx((0, 1), abs=1e-6)
    assert np.isfinite(tsne(np.ones((2, 3)))).all()


@pytest.mark.parametrize("shape", [(200, 200, 20), (1000, 1000)], ids=["volume", "2D image"])
def test_500_cases_of_pure_noise_stay_under_25_mb(shape):
    noise = np.random.default_rng(0).random(shape)
    scan = Scan.from_array(noise, (1, 1, 1) if len(shape) == 3 else None)
    masks = [("noise", scan.pixels[0] > cut, scan.pixels[0] < cut / 50) for cut in (0.5, 0.99)]
    stack = viewer_slices.encode_slices(ScanSlices(scan), lambda: masks, viewer_slices.bytes_per_case(500))
    assert stack.slices and 500 * len(json.dumps(asdict(stack))) < 20e6


def test_no_scan_is_kept_once_its_case_is_done(content_of, hearts, monkeypatch):
    alive, encode_slices = [], analysis.encode_slices

    def counted(*given):
        alive.append(sum(type(each) is Scan for each in gc.get_objects()))
        return encode_slices(*given)

    monkeypatch.setattr(analysis, "encode_slices", counted)
    content_of(ADAPTED, hearts / "imagesTr")
    assert len(alive) == 10 and max(alive) <= alive[0] + 2


@pytest.fixture(scope="module")
def clinic_data(tmp_path_factory, new_hearts, cts, new_moles):
    """Return labelled MRI with a damaged case, labelled CT, and an inbox with an unknown image. Names are markup."""
    root = tmp_path_factory.mktemp("data")
    mri, ct = (derive(data, root / name, {MARKUP: 1}, _blood) for name, data in (("mri", new_hearts), ("ct", cts)))
    for name in ("imagesTr/damaged_0000.nii.gz", "labelsTr/damaged.nii.gz"):
        (mri / name).write_bytes(b"no scan")
    inbox = shutil.copytree(new_moles / "images", root / FILE_MARKUP)
    shutil.copy(new_moles / "masks" / "mole_400.png", inbox / f"{FILE_MARKUP}.png")
    return mri, ct, inbox


@pytest.fixture(scope="module")
def report(tmp_path_factory, clinic_data):
    out, model = tmp_path_factory.mktemp("report") / "report.html", Snapshot.open(ADAPTED)
    renamed = [e.replace(structures=(e.structures[0].replace(name=MARKUP),)) for e in model.experts]
    renamed[2] = renamed[2].replace(name=MARKUP, family=MARKUP)
    model = replace(model, experts=tuple(renamed))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Snapshot, "open", lambda *_: model)
        Model(ADAPTED, quiet=True).report(out, clinic_data)
    return out


def test_a_faulty_file_is_named_without_the_folders_above_its_set(report, clinic_data):
    page = report.read_text()
    assert "mri/imagesTr/damaged_0000.nii.gz" in page and str(clinic_data[0].parent) not in page


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER).new_page()


@pytest.fixture
def page(tab, report):
    """Whatever a test does, the page must fetch nothing and report no fault."""
    events = []

    def note(event):
        events.append(getattr(event, "url", event))

    for kind in ("request", "console", "pageerror"):
        tab.on(kind, note)
    tab.set_viewport_size({"width": 1300, "height": 900})
    tab.goto(report.as_uri())
    yield tab
    for kind in ("request", "console", "pageerror"):
        tab.remove_listener(kind, note)
    assert [event for event in events if not str(event).startswith("data:")] == [report.as_uri()]


def _choose(page, text):
    page.locator("#list button", has_text=text).click()
    expect(page.locator("#viewer")).to_have_attribute("aria-busy", "false")


def test_names_stay_text_and_the_policy_admits_nothing_else(page):
    page.select_option("#set", label=FILE_MARKUP)
    expect(page.locator("#case-name")).to_have_text(FILE_MARKUP)
    expect(page.locator("#message")).to_contain_text("Unlike every scan")
    _choose(page, "mole_401")
    expect(page.locator("#rows tbody th")).to_have_text(MARKUP)
    expect(page.locator("#route dd").first).to_have_text(MARKUP)
    expect(page.locator("#model h4").last).to_have_text(f"Expert {MARKUP}")
    assert page.locator("#injected, img").count() == 0
    policy = page.locator("meta[http-equiv]").get_attribute("content")
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_cases_come_worst_first_after_those_without_a_mask(page):
    expect(page.locator("#message")).to_contain_text("damaged_0000.nii.gz")
    first, *dice = page.locator("#list span").all_inner_texts()
    assert first == "error" and len(dice) == 3 and dice == sorted(dice, key=float)
    page.locator("#routing a").nth(1).click()
    margins = page.locator("#list span").all_inner_texts()
    assert len(margins) == 6 and margins == sorted(margins, key=float) and float(margins[-1]) < 1


def test_the_viewer_shows_exactly_the_prediction_and_the_reference(page, clinic_data):
    _choose(page, "heart_201")
    number = int(re.search(r"slice (\d)", page.inner_text("#caption"))[1])
    mask = Model(ADAPTED).predict(clinic_data[0] / "imagesTr" / "heart_201_0000.nii.gz").mask
    inside = """path => Array.from({length: 4096}, (_, n) =>
        path.isPointInFill(new DOMPoint(n % 64 + 0.5, (n >> 6) + 0.5)))"""
    for selector, labels in (
        ("#predictions .area", mask),
        ("#references path", voxels(clinic_data[0] / "labelsTr" / "heart_201.nii.gz")),
    ):
        painted = np.reshape(page.locator(selector).evaluate(inside), (64, 64))
        assert painted.any() and np.array_equal(painted, labels[::-1, ::-1, number - 1].T > 0)
    padded = np.pad(mask[..., number - 1] > 0, 1)
    edges = sum(np.count_nonzero(np.diff(padded, axis=axis)) for axis in (0, 1))
    assert page.locator("#predictions [stroke]").evaluate("path => path.getTotalLength()") == edges


def test_the_keyboard_works_the_viewer(page):
    page.locator("#stage").press("ArrowDown")
    expect(page.locator("#viewer")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#list [aria-current] bdi")).to_have_text(page.locator("#list bdi").nth(1).inner_text())
    for key, number in (("Home", 1), ("ArrowRight", 2), ("End", 3), ("ArrowRight", 3), ("ArrowLeft", 2)):
        page.keyboard.press(key)
        expect(page.locator("#caption")).to_have_text(f"slice {number} of 3")
    for key, layer in (("p", "#predictions"), ("R", "#references")):
        expect(page.locator(layer)).to_be_visible()
        page.keyboard.press(key)
        expect(page.locator(layer)).to_be_hidden()
    page.keyboard.press("z")
    expect(page.locator("#canvas")).not_to_have_attribute("viewBox", "0 0 64 64")


def test_the_mouse_works_the_viewer(page):
    page.locator("#results [data-structure]").nth(1).click()
    expect(page.locator("#rows button")).to_have_attribute("aria-pressed", "true")
    page.locator("#slider").click(position={"x": 2, "y": 5})
    expect(page.locator("#caption")).to_have_text("slice 1 of 3")
    page.locator("#stage").hover()
    expect(page.locator("#pointed")).to_have_text(MARKUP)
    page.mouse.wheel(0, 100)
    expect(page.locator("#caption")).to_have_text("slice 2 of 3")


def test_the_forgetting_matrix_and_the_tsne_are_shown(page):
    mri, ct = (row.locator("td").all_inner_texts() for row in page.locator("#forgetting tbody tr").all())
    assert mri == [mri[0]] * 3 + ["0.0"] and ct == ["\N{EN DASH}", ct[1], ct[1], "0.0"] and float(ct[1]) > 50
    plotted, unplotted = page.locator("#adaptation article").all()
    assert [plotted.locator(f".embeddings {mark}").count() for mark in ("svg", "circle", ".cross")] == [2, 480, 480]
    expect(unplotted).to_contain_text("needs both kinds")


def test_a_phone_needs_no_scrolling_sideways(page):
    page.set_viewport_size({"width": 360, "height": 700})
    _choose(page, "heart_200")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#stage").bounding_box()["width"] > 300
