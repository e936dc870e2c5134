"""The preview image of a label map: its outlines on the most informative slices, and a legend."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from graftseg.labels.hierarchy import indices_within
from graftseg.labels.maps import LabelMap, Mask
from graftseg.rendering.colours import legend_colour
from graftseg.rendering.fonts import default_font, text_and_font
from graftseg.rendering.slices import ScanSlices, Size, informative_slices, max_pooled, run_lengths
from graftseg.scans import Scan

_SLICES = 6
_WIDTH_PX, _MAX_PANEL_PX, _MIN_PANEL_PX, _MIN_WIDTH_PX = 1080, 640, 160, 360
_GAP_PX, _LINE_PX, _TEXT_PX, _CAPTION_PX = 6, 22, 14, 12
_RING_PX = 11  # A structure that is narrower than this gets a ring of this radius.
_HALO_OPACITY = 110  # out of 255
_MAX_UNNUMBERED = 7  # With more structures than this, outlines also show their label values.
_BACKGROUND, _TEXT, _FAINT_TEXT = "#14181d", "#f2f4f7", "#aab3bf"


def preview_png(scan: Scan, voxels: LabelMap, labels: Mapping[int, str], parents: Mapping[str, str]) -> bytes:
    """Return a PNG that shows every structure on at least one slice. Its description has the legend as text."""
    slices, values = ScanSlices(scan, len(voxels) if voxels.ndim == 4 else 1), sorted(labels)
    areas = np.stack([np.bincount(*run_lengths(p), max(values) + 1)[values] for p in slices.planes(voxels)], 1)
    colours = {value: legend_colour(index) for index, value in enumerate(values) if areas[index].any()}
    # Slices without any structure are shown only if the whole label map is empty.
    shown = sorted(informative_slices(areas, min(_SLICES, int(areas.any(0).sum()) or 3)))
    columns = len(shown) if len(shown) <= 3 else math.ceil(math.sqrt(len(shown)))
    size = slices.display_size(min(max(_WIDTH_PX // columns, _MIN_PANEL_PX), _MAX_PANEL_PX))
    window = slices.window({index: slices.plane(voxels, index) > 0 for index in shown})
    panels = []
    for index in shown:
        panel = slices.image(index, size, window).convert("RGB")
        paint_outlines(panel, slices.plane(voxels, index), labels, parents, colours)
        add_caption(panel, slices.caption(index), slices.sides)
        panels.append(panel)
    legend = [(f"{value}  {labels[value]}", colour) for value, colour in colours.items()]
    description, content = PngInfo(), io.BytesIO()
    description.add_text("Description", "\n".join(text for text, _ in legend).encode(errors="replace").decode())
    montage(panels, columns, legend).save(content, "PNG", compress_level=3, pnginfo=description)
    return content.getvalue()


def paint_outlines(
    panel: Image.Image,
    plane: LabelMap,
    labels: Mapping[int, str],
    parents: Mapping[str, str],
    colours: Mapping[int, str],
) -> None:
    """Paint the outlines of one slice of a label map onto its image, in `colours` by label value."""
    masks = _masks(plane, labels, parents, panel.size)
    contours = {value: _contour(mask) for value, mask in masks.items()}
    if contours:  # A dark halo keeps an outline visible where the scan is bright.
        halo = _dilated(np.any([*contours.values()], 0), 1)
        panel.paste("black", mask=Image.fromarray(halo * np.uint8(_HALO_OPACITY)))
    for value, contour in contours.items():
        panel.paste(colours[value], mask=Image.fromarray(contour))
    pen = ImageDraw.Draw(panel)
    for value, mask in masks.items():
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        x, y = int(mask[rows[0]].argmax()), int(rows[0])
        if max(np.ptp(rows), np.ptp(columns)) < _RING_PX:
            x, y = int(columns.mean()), int(rows.mean())
            pen.circle((x, y), _RING_PX, outline=colours[value], width=2)
            y -= _RING_PX
        if len(colours) > _MAX_UNNUMBERED:
            _write(pen, (x, max(y - 2, _CAPTION_PX)), str(value), "ms")


def _masks(plane: LabelMap, labels: Mapping[int, str], parents: Mapping[str, str], size: Size) -> dict[int, Mask]:
    """Return each label value's mask at this size, the largest first. A mask includes its nested structures."""
    areas = np.bincount(*run_lengths(plane))
    values = sorted(filter(None, np.flatnonzero(areas).tolist()), key=lambda value: -areas[value])
    names = [labels[value] for value in values]
    masks = {}
    for value, name in zip(values, names, strict=True):
        mask = np.isin(plane, np.array(values, plane.dtype)[indices_within(name, names, parents)], kind="sort")
        small = Image.fromarray(max_pooled(mask, size).view(np.uint8) * np.uint8(255))
        # After enlarging, even a single pixel exceeds 0.4 somewhere.
        masks[value] = np.asarray(small.resize(size, Image.Resampling.BILINEAR)) > 0.4 * 255
    return {value: mask for value, mask in masks.items() if mask.any()}


def _contour(mask: Mask) -> Mask:
    """Return the two pixels inside a mask's edge, so that neighbours' outlines both show. Thin parts are thickened."""
    core = ~_dilated(~np.pad(mask, 1), 2)[1:-1, 1:-1]
    return mask & ~core | _dilated(mask & ~_dilated(core, 4), 1)


def _dilated(mask: Mask, pixels: int) -> Mask:
    """Dilate a mask with shifted copies, which is much faster than SciPy's general dilation."""
    dilated = mask.copy()
    for _ in range(pixels):
        before = dilated.copy()
        dilated[1:] |= before[:-1]
        dilated[:-1] |= before[1:]
        dilated[:, 1:] |= before[:, :-1]
        dilated[:, :-1] |= before[:, 1:]
    return dilated


def add_caption(panel: Image.Image, caption: str, sides: str = "") -> None:
    """Write the caption in the lower left corner, and the letters of the left and the upper side."""
    pen, (width, height) = ImageDraw.Draw(panel), panel.size
    _write(pen, (5, height - 4), caption, "ld")
    if sides:
        _write(pen, (5, height // 2), sides[0], "lm")
        _write(pen, (width // 2, 3), sides[2], "ma")


def _write(pen: ImageDraw.ImageDraw, position: tuple[int, int], text: str, anchor: str) -> None:
    pen.text(position, text, _TEXT, default_font(_CAPTION_PX), anchor, stroke_width=1, stroke_fill="black")


def montage(panels: Sequence[Image.Image], columns: int, legend: Sequence[tuple[str, str]]) -> Image.Image:
    """Arrange the panels in rows, above a legend that is given as texts with their colours."""
    across, down = (side + _GAP_PX for side in panels[0].size)
    entries = [text_and_font(text, _TEXT_PX) for text, _ in legend]
    entry_px = max((math.ceil(font.getlength(text)) for text, font in entries), default=0) + 2 * _LINE_PX
    width, top = max(columns * across + _GAP_PX, entry_px, _MIN_WIDTH_PX), -(-len(panels) // columns) * down + _GAP_PX
    per_line = width // entry_px
    canvas = Image.new("RGB", (width, top + max(-(-len(entries) // per_line), 1) * _LINE_PX + _GAP_PX), _BACKGROUND)
    for index, panel in enumerate(panels):
        canvas.paste(panel, (_GAP_PX + index % columns * across, _GAP_PX + index // columns * down))
    pen = ImageDraw.Draw(canvas)
    for index, ((text, font), (_, colour)) in enumerate(zip(entries, legend, strict=True)):
        x, y = _GAP_PX + index % per_line * entry_px, top + index // per_line * _LINE_PX + _LINE_PX // 2
        pen.rounded_rectangle((x, y - 6, x + 12, y + 6), 3, colour)
        pen.text((x + 19, y), text, _TEXT, font, "lm")
    if not entries:
        pen.text((_GAP_PX, top + _LINE_PX // 2), "No structure was found.", _FAINT_TEXT, default_font(_TEXT_PX), "lm")
    return canvas
