import io
import json

import numpy as np
import pytest
from PIL import Image
from scans.builders import disc, noise, save_2d_image

from graftseg.datasets import check, open_dataset
from graftseg.runtime.errors import DataError

BINARY = disc().astype(np.uint8)
CLASSES = BINARY + disc(7)
BLACK, RED, GREEN, WHITE = (0, 0, 0), (255, 0, 0), (0, 255, 0), (255, 255, 255)


def painted(classes, *colours):
    return np.array(colours, np.uint8)[classes]


def indexed(classes, *colours):
    image = Image.fromarray(classes.astype(np.uint8))
    image.putpalette(bytes(np.ravel(colours).tolist()))
    return image


def resized(values, resampling, factor=4):
    small = Image.fromarray(values).resize((round(64 / factor), round(48 / factor)), Image.Resampling.NEAREST)
    return small.resize((64, 48), resampling)


def through_jpeg(values):
    content = io.BytesIO()
    Image.fromarray(values).save(content, "JPEG")
    return np.asarray(Image.open(content))


def build(root, *masks, ending=".png", labels=None, **options):
    for number, mask in enumerate(masks):
        save_2d_image(root / f"images/{number}.png", noise(48, 64))
        save_2d_image(root / f"masks/{number}{ending}", mask, **options)
    if labels:
        (root / "dataset.json").write_text(json.dumps({"labels": labels}))
    dataset = open_dataset(root)
    return dataset, [dataset.load(case)[1].values[0] for case in dataset.cases]


BINARY_FORMS = {
    "0/1": BINARY,
    "0/255": BINARY * 255,
    "16-bit": BINARY * np.uint16(65535),
    "1-bit": disc(),
    "palette": indexed(BINARY, BLACK, RED),
    "palette with white first": indexed(1 - BINARY, WHITE, BLACK),
    "palette of one colour": indexed(BINARY, BLACK, BLACK),
    "white": painted(BINARY, BLACK, WHITE),
    "red": painted(BINARY, BLACK, RED),
    "opaque": painted(BINARY, (*BLACK, 255), (*WHITE, 255)),
    "on transparent white": painted(BINARY, (*WHITE, 0), (*RED, 90)),
    "in alpha alone": painted(BINARY, (*BLACK, 0), (*BLACK, 255)),
    "alpha never filled": painted(BINARY, (*BLACK, 0), (*WHITE, 0)),
}


@pytest.mark.parametrize("labels", [None, {"background": 0, "lesion": 1}])
@pytest.mark.parametrize("form", BINARY_FORMS)
def test_a_binary_mask_is_one_structure_however_it_is_saved(tmp_path, form, labels):
    dataset, [values] = build(tmp_path, BINARY_FORMS[form], labels=labels)
    assert [(s.value, s.members) for s in dataset.structures] == [(1, {1})]
    assert np.array_equal(values, BINARY)


def test_binary_forms_may_be_mixed_in_one_set(tmp_path):
    dataset, maps = build(tmp_path, *BINARY_FORMS.values())
    assert len(dataset.structures) == 1 and all(np.array_equal(values, BINARY) for values in maps)


@pytest.mark.parametrize(
    "mask",
    [
        CLASSES,
        painted(CLASSES, BLACK, (1, 1, 1), (2, 2, 2)),
        painted(CLASSES, BLACK, RED, GREEN),
        painted(CLASSES, WHITE, RED, GREEN),
        indexed(CLASSES, BLACK, GREEN, RED),
        indexed(CLASSES, (68, 1, 84), GREEN, RED),
    ],
)
def test_classes_are_the_same_as_values_colours_or_palette(tmp_path, mask):
    assert np.array_equal(build(tmp_path, mask)[1][0], CLASSES)


def test_a_colour_keeps_its_class_where_palettes_differ_between_masks(tmp_path):
    dataset, maps = build(tmp_path, indexed(BINARY, BLACK, GREEN), indexed(CLASSES, BLACK, RED, GREEN))
    assert [structure.colour for structure in dataset.structures] == ["#ff0000", "#00ff00"]
    assert np.array_equal(maps, [BINARY * 2, CLASSES])


def test_declared_values_are_a_palettes_indices(tmp_path):
    _, [values] = build(tmp_path, indexed(CLASSES, BLACK, GREEN, RED), labels={"rim": 1, "core": 2})
    assert np.array_equal(values, CLASSES)


@pytest.mark.parametrize("levels", [(0, 128, 255), (0, 85, 170, 255), (0, 1, 2, 255), (0, 1, 254, 255)])
@pytest.mark.parametrize("radius", [0.9, 1.5, 6])
def test_grey_classes_are_not_taken_for_blur(tmp_path, levels, radius):
    spots = (disc(radius, (20, 14 * index)) * level for index, level in enumerate(levels))
    mask = sum(spots).astype(np.uint8)
    assert np.array_equal(build(tmp_path, mask)[1][0], mask)


@pytest.mark.parametrize("quality", [40, 75, 95])
@pytest.mark.parametrize("colour", [WHITE, RED, (128, 128, 128)])
def test_a_jpeg_mask_has_two_classes(tmp_path, quality, colour):
    masks = painted(BINARY, BLACK, colour), painted(BINARY * 0, BLACK)
    dataset, [values, empty] = build(tmp_path, *masks, ending=".jpg", quality=quality)
    assert len(dataset.structures) == 1 and not empty.any()
    assert np.count_nonzero(values != BINARY) <= 0.03 * BINARY.sum()


@pytest.mark.parametrize(
    "mask",
    [
        resized(BINARY * 255, Image.Resampling.BILINEAR),
        resized(BINARY * 255, Image.Resampling.BICUBIC, 2),
        resized(BINARY * 200, Image.Resampling.LANCZOS, 2),
        resized(BINARY * 255, Image.Resampling.BOX, 0.5),
        resized(BINARY * 255, Image.Resampling.LANCZOS, 0.3),
        resized(painted(BINARY, BLACK, RED), Image.Resampling.BILINEAR, 2),
        resized(painted(BINARY, (*BLACK, 0), (*RED, 255)), Image.Resampling.BILINEAR, 2),
        through_jpeg(BINARY * 255),
    ],
)
def test_a_blurred_png_mask_has_two_classes(tmp_path, mask):
    dataset, [values] = build(tmp_path, mask)
    assert len(dataset.structures) == 1
    assert np.count_nonzero(values != BINARY) <= 0.15 * BINARY.sum()


@pytest.mark.parametrize(
    ("mask", "ending"),
    [
        (painted(CLASSES, BLACK, RED, GREEN), ".jpg"),
        (CLASSES * 127, ".jpg"),
        (BINARY * 200 + disc(7) * np.uint8(55), ".jpg"),
        (CLASSES, ".jpg"),
        (resized(CLASSES * 127, Image.Resampling.BILINEAR, 2), ".png"),
        (resized(painted(CLASSES, BLACK, RED, GREEN), Image.Resampling.BILINEAR, 2), ".png"),
        (noise(48, 64), ".png"),
        (noise(48, 64) * BINARY, ".png"),
        (noise(48, 64, 3), ".jpg"),
        (resized(noise(48, 64), Image.Resampling.BICUBIC, 8), ".png"),
    ],
)
def test_blurred_classes_and_images_are_refused_rather_than_merged(tmp_path, mask, ending):
    with pytest.raises(DataError, match=r"masks/0.*not a label map"):
        build(tmp_path, mask, ending=ending)


def test_an_upright_mask_fits_a_jpeg_with_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_2d_image(tmp_path / "images/a.jpg", np.rot90(BINARY * 255), exif=exif)
    save_2d_image(tmp_path / "masks/a.png", BINARY)
    dataset = open_dataset(tmp_path)
    scan, labels = dataset.load(dataset.cases[0])
    assert np.array_equal(scan.pixels[0] > 127, labels.values)
    save_2d_image(tmp_path / "masks/a.png", np.rot90(BINARY))
    assert "EXIF" in check(tmp_path).problems[0]


def test_an_inverted_mask_gets_a_note(tmp_path):
    build(tmp_path, ~disc())
    assert "corners" in check(tmp_path).notes[0]


@pytest.mark.parametrize("value", [1, 255])
def test_a_0_255_mask_is_named_by_either_value(tmp_path, value):
    build(tmp_path, BINARY * 255)
    assert [(s.name, s.value) for s in open_dataset(tmp_path, {value: "lesion"}).structures] == [("lesion", 1)]


def test_a_name_for_an_absent_value_or_one_name_for_two_is_refused(tmp_path):
    build(tmp_path, CLASSES)
    with pytest.raises(DataError, match="label 3 is named 'cup', but the masks hold only 1, 2"):
        open_dataset(tmp_path, {3: "cup"})
    with pytest.raises(DataError, match="one name"):
        open_dataset(tmp_path, {1: "Optic disc", 2: "optic_disc"})
