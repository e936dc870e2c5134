import struct
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scans.builders import disc, noise, save_2d_image

from graftseg.runtime.errors import DataError
from graftseg.scans import label_suffix, read_scan, write_labels

GREY = noise(5, 7)


def save_deep_png(path, values, size=None):
    """Pillow cannot write 16-bit colour."""
    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", *(size or (width, height)), 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    body = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    return path


def save_deep_tiff(path, values, *, deflate=False, photometric=2, planar=1):
    height, width, bands = values.shape
    content = values.astype("<u2").tobytes()
    content = zlib.compress(content) if deflate else content
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: photometric, 273: 200}
    tags |= {277: bands, 278: height, 279: len(content), 284: planar}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes((b"II*\0" + struct.pack("<IH", 8, len(tags)) + directory).ljust(200, b"\0") + content)
    return path


@pytest.mark.parametrize(
    ("mode", "ending"),
    [*((mode, ".png") for mode in ("L", "LA", "P", "RGB", "RGBA")), ("RGB", ".BMP"), ("CMYK", ".tif")],
)
def test_grey_is_one_channel_however_it_is_saved(tmp_path, mode, ending):
    scan = read_scan(save_2d_image(tmp_path / f"a{ending}", Image.fromarray(GREY).convert(mode)))
    assert np.array_equal(scan.pixels, GREY[None, None])
    assert scan.is_2d and scan.geometry.spacing_mm == (1, 1, 1) and label_suffix(Path("a.JPG")) == ".png"


def test_colour_is_three_channels_without_alpha(tmp_path):
    rgba = noise(5, 7, 4)
    pixels = read_scan(save_2d_image(tmp_path / "a.png", rgba)).pixels
    assert np.array_equal(pixels[:, 0], rgba.transpose(2, 0, 1)[:3])


@pytest.mark.parametrize(("dtype", "name"), [("<u2", "a.png"), ("<u2", "a.tif"), (">u2", "a.tif"), ("f4", "a.tif")])
def test_deep_grey_keeps_its_depth(tmp_path, dtype, name):
    values = noise(5, 7, top=2**16, dtype=dtype)
    assert np.array_equal(read_scan(save_2d_image(tmp_path / name, values)).pixels[0, 0], values)


def test_deep_colour_keeps_its_depth(tmp_path):
    values = noise(5, 7, 4, top=4096, dtype=np.uint16)
    rgb, grey = values[..., :3], values[..., :1]
    for path, expected in (
        (save_deep_png(tmp_path / "rgb.png", rgb), rgb),
        (save_deep_png(tmp_path / "rgba.png", values), rgb),
        (save_deep_png(tmp_path / "la.png", values[..., :2]), grey),
        (save_deep_png(tmp_path / "grey.png", grey.repeat(3, 2)), grey),
        (save_deep_tiff(tmp_path / "raw.tif", rgb), rgb),
        (save_deep_tiff(tmp_path / "deflated.tif", rgb, deflate=True), rgb),
        (save_deep_tiff(tmp_path / "inverted.tif", ~grey, photometric=0), grey),
    ):
        assert np.array_equal(read_scan(path).pixels[:, 0], expected.transpose(2, 0, 1)), path


@pytest.mark.parametrize("ending", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(("tag", "store"), [(6, np.rot90), (3, np.flip), (2, np.fliplr), (5, np.transpose)])
def test_a_2d_image_stands_as_a_viewer_shows_it(tmp_path, ending, tag, store):
    exif = Image.Exif()
    exif[0x0112] = tag
    scan = read_scan(save_2d_image(tmp_path / f"a{ending}", store(disc() * np.uint8(255)), exif=exif))
    assert np.array_equal(scan.pixels[0, 0] > 127, disc())


@pytest.mark.parametrize(("value", "mode"), [(3, "L"), (820, "I;16")])
def test_a_label_map_is_a_single_channel_png(tmp_path, value, mode):
    scan = read_scan(save_2d_image(tmp_path / "a.jpg", noise(48, 64, 3)))
    write_labels(disc()[None] * value, scan, tmp_path / "out.png")
    with Image.open(tmp_path / "out.png") as written:
        assert written.mode == mode and np.array_equal(written, disc() * value)


def test_a_2d_images_nifti_mask_lies_where_itk_puts_the_image(tmp_path):
    write_labels(disc()[None], read_scan(save_2d_image(tmp_path / "a.png", noise(48, 64))), tmp_path / "a.nii.gz")
    written = nib.load(tmp_path / "a.nii.gz")
    assert np.array_equal(written.get_fdata()[..., 0], disc().T)
    assert np.array_equal(written.affine, np.diag([-1, -1, 1, 1]))


def test_a_tiff_stack_is_refused_but_a_preview_page_is_not(tmp_path):
    page = Image.fromarray(GREY)
    with pytest.raises(DataError, match="several pages"):
        read_scan(save_2d_image(tmp_path / "a.tif", page, save_all=True, append_images=[page]))
    path = save_2d_image(tmp_path / "b.tif", page, save_all=True, append_images=[page.resize((2, 2))])
    assert np.array_equal(read_scan(path).pixels[0, 0], GREY)


def test_deep_colour_in_planes_is_refused_rather_than_misread(tmp_path):
    with pytest.raises(DataError, match="3 TIFF channels"):
        read_scan(save_deep_tiff(tmp_path / "a.tif", noise(5, 7, 3, dtype=np.uint16), planar=2))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp"])
def test_a_truncated_image_is_refused_by_name(tmp_path, name):
    path = save_2d_image(tmp_path / name, noise(48, 64, 3))
    content = path.read_bytes()
    for length in (0, 5, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(DataError, match=rf"{name}.*damaged"):
            read_scan(path)


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    with pytest.raises(DataError, match="over the limit"):
        read_scan(save_deep_png(tmp_path / "a.png", noise(1, 1, 3), size=(side, side)))
