import io
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from graftseg import GraftsegError, Model
from graftseg.inference.result import Result
from graftseg.rendering import fonts
from graftseg.rendering.colours import PALETTE
from graftseg.rendering.slices import ScanSlices, informative_slices
from graftseg.scans import Scan


def _result(pixels, mask, names, **geometry):
    """Make a result from arrays in the input's own axis order."""
    scan = Scan.from_array(pixels, **geometry)
    voxels = Scan.from_array(mask, **geometry).pixels.astype(np.uint8)
    return Result("ok", scan, voxels if len(voxels) > 1 else voxels[0], labels=dict(enumerate(names, 1)))


def _preview(result):
    return Image.open(io.BytesIO(result.preview_png()))


def _outline(preview, index=0):
    """Return the rows and columns of a structure's colour on the slices, above a legend of one line."""
    return np.nonzero((np.asarray(preview)[:-28] == ImageColor.getrgb(PALETTE[index])).all(2))


def test_a_notebook_shows_a_result_and_nothing_for_a_refusal(heart_scan):
    model = Model(Path(__file__).parents[1] / "fixtures" / "format-2" / "model")
    preview = Image.open(io.BytesIO(model.predict(heart_scan)._repr_png_()))
    assert preview.text["Description"].split()[1::2] == ["left_heart", "right_ventricle"]
    assert all(len(_outline(preview, index)[0]) > 100 for index in range(2))
    refused = model.predict(np.eye(40))
    assert refused._repr_png_() is None
    with pytest.raises(GraftsegError, match=re.escape(f"There is no mask. {refused.message}")):
        refused.preview_png()


@pytest.mark.parametrize("thick", [0, 1, 2], ids=["sagittal", "coronal", "axial"])
@pytest.mark.parametrize("stored", [1, -1], ids=["RAS", "LPI"])
def test_slices_have_radiological_orientation_and_true_proportions(thick, stored):
    """A cube of 12 mm lies to the right, the front and the top, on pixels that are not square."""
    spacing = np.insert([1.0, 2.0], thick, 12)
    mask = np.zeros((96 / spacing).astype(int), np.uint8)
    mask[tuple(slice(int(72 / mm), int(84 / mm)) for mm in spacing)] = 1
    mask, affine = mask[::stored, ::stored, ::stored], np.diag([*stored * spacing, 1])
    result = _result(mask * 100, mask, ["cube"], affine=affine)
    preview = _preview(result)
    rows, columns = _outline(preview)
    assert rows.max() < preview.height / 3 and columns.max() < preview.width / 3
    assert np.ptp(rows) == pytest.approx(np.ptp(columns), abs=3)
    assert np.asarray(preview)[int(rows.mean()), int(columns.mean())].min() > 200, "the image lies under its mask"
    assert ScanSlices(result.scan).caption(6 if thick == 2 else 1) == f"slice {7 if stored == 1 else 2} of 8"


def test_one_pixel_of_a_large_photograph_is_ringed_where_it_lies():
    mask = np.zeros((1, 3000, 4000), np.uint8)
    mask[0, 2251, 1001] = 1
    scan = Scan.from_array(np.full((3000, 4000), 90, np.uint8))
    preview = _preview(Result("ok", scan, mask, labels={1: "speck"}))
    rows, columns = _outline(preview)
    assert preview.width < 700 and np.ptp(rows) > 15
    assert (rows.mean(), columns.mean()) == pytest.approx((6 + 360, 6 + 160), abs=2)


def test_every_structure_gets_a_slice_and_then_every_lesion():
    areas = np.zeros((3, 200), int)
    areas[0, 20:180], areas[1, 50:60], areas[1, 171], areas[2, 3] = 5000, 300, 2, 1
    assert informative_slices(areas, 1) == [50, 3]
    assert informative_slices(areas, 3) == [50, 3, 171]
    assert sorted(informative_slices(areas, 999)) == list(range(200))


def test_a_hundred_structures_on_a_slice_each_are_all_shown():
    mask = np.zeros((16, 16, 100), np.uint8)
    mask[4:12, 4:12] = np.arange(1, 101)
    preview = _preview(_result(mask, mask, [f"vertebra {n}" for n in range(100)], spacing_mm=(1, 1, 3)))
    assert len(preview.text["Description"].splitlines()) == 100 and max(preview.size) < 2200
    edges = [preview.getpixel((6 + n % 10 * 166 + 40, 6 + n // 10 * 166 + 70)) for n in range(100)]
    assert edges == [ImageColor.getrgb(PALETTE[n % len(PALETTE)]) for n in range(100)]


def test_a_series_shows_the_frame_that_has_the_structure():
    mask = np.zeros((20, 20, 3, 5), np.uint8)
    mask[5:15, 5:15, 1, 3] = 1
    result = _result(mask * 100, mask, ["flash"], spacing_mm=(1, 1, 5))
    rows, columns = _outline(preview := _preview(result))
    assert np.asarray(preview)[int(rows.mean()), int(columns.mean())].min() > 200
    assert ScanSlices(result.scan, 5).caption(10) == "frame 4 of 5, slice 2 of 3"


def test_an_empty_mask_on_a_blank_scan_shows_slices_and_no_legend():
    blank = np.zeros((20, 20, 9))
    preview = _preview(_result(blank, blank, ["liver"], spacing_mm=(1, 1, 3)))
    assert preview.width > 2 * preview.height and not preview.text["Description"]


def test_cts_window_takes_in_a_structure_that_is_not_soft_tissue():
    units = np.repeat([-1000, -800, 40, 900], 10) * np.ones((4, 40, 1))
    slices = ScanSlices(scan := Scan.from_array(units.T, (1, 1, 3)))
    plane = slices.plane(scan.pixels, 0)
    assert slices.window({0: plane == 40}) == (-160, 240)
    assert slices.window({0: plane == -800})[0] < -800 and slices.window({0: plane == 900})[1] > 900


def test_names_in_any_script_are_kept_and_never_rendered_as_boxes(monkeypatch):
    names = ["печень", "肝臓", "كبد", "two\nlines" + "!" * 500]
    mask = np.arange(5).repeat(8) * np.ones((40, 1))
    preview = _preview(_result(mask, mask, names))
    assert all(name in preview.text["Description"] for name in names) and preview.width < 700
    monkeypatch.setattr(fonts, "_system_font", lambda name, size_px: None)
    assert fonts.text_and_font("肝臓", 14)[0] == r"\u809d\u81d3"


def test_a_long_scan_is_never_copied():
    scan = Scan.from_array(np.zeros((256, 256, 300), np.uint8), (1, 1, 1))
    voxels = np.zeros(scan.geometry.shape, np.uint8)
    voxels[20:280, 50:200, 50:200] = 1
    tracemalloc.start()
    Result("ok", scan, voxels, labels={1: "liver"}).preview_png()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < voxels.nbytes / 4


@pytest.mark.parametrize(
    "vision",
    [
        np.eye(3),
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ],
    ids=["normal", "protan", "deutan", "tritan"],
)
def test_colour_blind_readers_can_tell_the_colours_apart(vision):
    """Machado's matrices simulate each deficiency. Distances are in CIELAB, where 2 is just noticeable."""
    linear = ((np.array([ImageColor.getrgb(colour) for colour in PALETTE]) / 255 + 0.055) / 1.055) ** 2.4
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(to_xyz @ (vision @ linear.T).clip(0, 1))
    lab = np.stack([116 * y, 500 * (x - y), 200 * (y - z)], 1)
    assert np.linalg.norm(lab[:, None] - lab, axis=2)[np.triu_indices(len(lab), 1)].min() > 15
