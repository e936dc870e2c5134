"""Make the README's picture: run the demo, and draw its one model's outlines on three new scans.

python benchmarks/picture.py docs/demo.png
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

import graftseg
from graftseg.demo import run_demo
from graftseg.rendering.colours import legend_colour
from graftseg.rendering.preview import annotate, outline, sheet
from graftseg.rendering.slices import ScanSlices

SCANS = {
    "heart_200_0000.nii.gz": "1. learned: hearts by MRI",
    "mole_400.jpg": "2. learned: moles",
    "ct_600_0000.nii.gz": "3. adapted: hearts by CT, without labels",
}
SIDE_PX = 260


def picture(demo: Path) -> Image.Image:
    model, panels, colours = graftseg.Model(demo / "clinic", threads=1), [], {}
    for name, caption in SCANS.items():
        result = model.predict(demo / "inbox" / name)
        sections = ScanSlices(result.scan)
        index, size = sections.count // 3, sections.fitted(round(SIDE_PX * max(sections.aspect, 1)))
        plane = sections.plane(result.voxels, index)
        panel = sections.image(index, size, sections.window({index: plane > 0})).convert("RGB")
        own = {value: colours.setdefault(label, legend_colour(len(colours))) for value, label in result.labels.items()}
        outline(panel, plane, result, own)
        left = (size[0] - SIDE_PX) // 2
        panels.append(panel.crop((left, 0, left + SIDE_PX, SIDE_PX)))
        annotate(panels[-1], caption)
    return sheet(panels, len(panels), list(colours.items())).quantize(method=Image.Quantize.MAXCOVERAGE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run_demo(Path(folder), "cpu", 1)
        picture(Path(folder)).save(sys.argv[1], optimize=True)
