"""One picture of a result: its outlines on the slices that tell most, and a legend."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from graftseg.labels.hierarchy import within
from graftseg.labels.maps import LabelMap, Mask
from graftseg.rendering.colours import legend_colour
from graftseg.rendering.fonts import lettered, plain_font
from graftseg.rendering.slices import ScanSlices, Size, informative_slices, reduced, runs
from graftseg.scans import Scan

_SLICES = 6
_WIDTH_PX, _SINGLE_PX, _LEAST_PANEL_PX, _LEAST_WIDTH_PX = 1080, 640, 160, 360
_GAP_PX, _LINE_PX, _TEXT_PX, _NOTE_PX = 6, 22, 14, 12
_RING_PX = 11  # the radius of a ring around what is smaller across than that
_SHADOW = 110  # of 255
_UNNUMBERED = 7  # beyond so many colours, outlines carry their label too
_PAPER, _INK, _FAINT = "#14181d", "#f2f4f7", "#aab3bf"


def preview_png(scan: Scan, voxels: LabelMap, labels: Mapping[int, str], parents: Mapping[str, str]) -> bytes:
    """Show every structure of a label map on at least one slice. The file's description has the legend as text."""
    sections, values = ScanSlices(scan, len(voxels) if voxels.ndim == 4 else 1), sorted(labels)
    areas = np.stack([np.bincount(*runs(p), max(values) + 1)[values] for p in sections.planes(voxels)], 1)
    found = {value: legend_colour(place) for place, value in enumerate(values) if areas[place].any()}
    # Slices without a structure say little, so there are none unless all are.
    shown = sorted(informative_slices(areas, min(_SLICES, int(areas.any(0).sum()) or 3)))
    columns = len(shown) if len(shown) <= 3 else math.ceil(math.sqrt(len(shown)))
    size = sections.fitted(min(max(_WIDTH_PX // columns, _LEAST_PANEL_PX), _SINGLE_PX))
    window = sections.window({index: sections.plane(voxels, index) > 0 for index in shown})
    panels = []
    for index in shown:
        panel = sections.image(index, size, window).convert("RGB")
        outline(panel, sections.plane(voxels, index), labels, parents, found)
        annotate(panel, sections.caption(index), sections.sides)
        panels.append(panel)
    legend = [(f"{value}  {labels[value]}", colour) for value, colour in found.items()]
    description, content = PngInfo(), io.BytesIO()
    description.add_text("Description", "\n".join(text for text, _ in legend).encode(errors="replace").decode())
    sheet(panels, columns, legend).save(content, "PNG", compress_level=3, pnginfo=description)
    return content.getvalue()


def outline(
    panel: Image.Image,
    plane: LabelMap,
    labels: Mapping[int, str],
    parents: Mapping[str, str],
    colours: Mapping[int, str],
) -> None:
    """Draw one slice of the result's map on its picture, in `colours` by label value."""
    masks = _masks(plane, labels, parents, panel.size)
    rims = {value: _rim(mask) for value, mask in masks.items()}
    if rims:  # a shadow, for where the scan is as light as the colour
        panel.paste("black", mask=Image.fromarray(_grown(np.any([*rims.values()], 0), 1) * np.uint8(_SHADOW)))
    for value, rim in rims.items():
        panel.paste(colours[value], mask=Image.fromarray(rim))
    pen = ImageDraw.Draw(panel)
    for value, mask in masks.items():
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        x, y = int(mask[rows[0]].argmax()), int(rows[0])
        if max(np.ptp(rows), np.ptp(columns)) < _RING_PX:
            x, y = int(columns.mean()), int(rows.mean())
            pen.circle((x, y), _RING_PX, outline=colours[value], width=2)
            y -= _RING_PX
        if len(colours) > _UNNUMBERED:
            _write(pen, (x, max(y - 2, _NOTE_PX)), str(value), "ms")


def _masks(plane: LabelMap, labels: Mapping[int, str], parents: Mapping[str, str], size: Size) -> dict[int, Mask]:
    """By label value, the largest first, each with what is nested in it, and at the panel's size."""
    areas = np.bincount(*runs(plane))
    values = sorted(filter(None, np.flatnonzero(areas).tolist()), key=lambda value: -areas[value])
    names = [labels[value] for value in values]
    masks = {}
    for value, name in zip(values, names, strict=True):
        mask = plane == value
        for inner in np.compress(within(name, names, parents), values).tolist():
            if inner != value:
                mask |= plane == inner
        small = Image.fromarray(reduced(mask, size).view(np.uint8) * np.uint8(255))
        # Enlarging leaves even a lone pixel over 0.4 somewhere.
        masks[value] = np.asarray(small.resize(size, Image.Resampling.BILINEAR)) > 0.4 * 255
    return {value: mask for value, mask in masks.items() if mask.any()}


def _rim(mask: Mask) -> Mask:
    """Two pixels inside the edge, so that neighbours each keep their side of it. Specks are thickened."""
    core = ~_grown(~np.pad(mask, 1), 2)[1:-1, 1:-1]
    return mask & ~core | _grown(mask & ~_grown(core, 4), 1)


def _grown(mask: Mask, pixels: int) -> Mask:
    grown = mask.copy()
    for _ in range(pixels):
        before = grown.copy()
        grown[1:] |= before[:-1]
        grown[:-1] |= before[1:]
        grown[:, 1:] |= before[:, :-1]
        grown[:, :-1] |= before[:, 1:]
    return grown


def annotate(panel: Image.Image, caption: str, sides: str = "") -> None:
    pen, (width, height) = ImageDraw.Draw(panel), panel.size
    _write(pen, (5, height - 4), caption, "ld")
    if sides:
        _write(pen, (5, height // 2), sides[0], "lm")
        _write(pen, (width // 2, 3), sides[2], "ma")


def _write(pen: ImageDraw.ImageDraw, place: tuple[int, int], text: str, anchor: str) -> None:
    pen.text(place, text, _INK, plain_font(_NOTE_PX), anchor, stroke_width=1, stroke_fill="black")


def sheet(panels: Sequence[Image.Image], columns: int, legend: Sequence[tuple[str, str]]) -> Image.Image:
    """The panels in rows, above the legend's texts and colours."""
    across, down = (side + _GAP_PX for side in panels[0].size)
    entries = [lettered(text, _TEXT_PX) for text, _ in legend]
    entry_px = max((math.ceil(font.getlength(text)) for text, font in entries), default=0) + 2 * _LINE_PX
    width, top = max(columns * across + _GAP_PX, entry_px, _LEAST_WIDTH_PX), -(-len(panels) // columns) * down + _GAP_PX
    per_line = width // entry_px
    whole = Image.new("RGB", (width, top + max(-(-len(entries) // per_line), 1) * _LINE_PX + _GAP_PX), _PAPER)
    for place, panel in enumerate(panels):
        whole.paste(panel, (_GAP_PX + place % columns * across, _GAP_PX + place // columns * down))
    pen = ImageDraw.Draw(whole)
    for place, ((text, font), (_, colour)) in enumerate(zip(entries, legend, strict=True)):
        x, y = _GAP_PX + place % per_line * entry_px, top + place // per_line * _LINE_PX + _LINE_PX // 2
        pen.rounded_rectangle((x, y - 6, x + 12, y + 6), 3, colour)
        pen.text((x + 19, y), text, _INK, font, "lm")
    if not entries:
        pen.text((_GAP_PX, top + _LINE_PX // 2), "No structure was found.", _FAINT, plain_font(_TEXT_PX), "lm")
    return whole
