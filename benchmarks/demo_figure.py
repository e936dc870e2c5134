"""Make the README's figure: run the demo, and paint its model's outlines on three new scans.

python benchmarks/demo_figure.py docs/demo.png
"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

import graftseg
from graftseg.demo import run_demo
from graftseg.rendering.colours import legend_colour
from graftseg.rendering.preview import add_caption, montage, paint_outlines
from graftseg.rendering.slices import ScanSlices

SCANS = {
    "heart_200_0000.nii.gz": "1. learned: hearts by MRI",
    "mole_400.jpg": "2. learned: moles",
    "ct_600_0000.nii.gz": "3. adapted: hearts by CT, without labels",
}
SIDE_PX = 260


def figure(demo: Path) -> Image.Image:
    model, panels, colours = graftseg.Model(demo / "clinic", threads=1), [], {}
    for name, caption in SCANS.items():
        result = model.predict(demo / "inbox" / name)
        slices = ScanSlices(result.scan)
        index, size = slices.count // 3, slices.display_size(round(SIDE_PX * max(slices.aspect, 1)))
        plane = slices.plane(result.voxels, index)
        panel = slices.image(index, size, slices.window({index: plane > 0})).convert("RGB")
        own = {value: colours.setdefault(label, legend_colour(len(colours))) for value, label in result.labels.items()}
        paint_outlines(panel, plane, result.labels, result.parents, own)
        left = (size[0] - SIDE_PX) // 2
        panels.append(panel.crop((left, 0, left + SIDE_PX, SIDE_PX)))
        add_caption(panels[-1], caption)
    return montage(panels, len(panels), list(colours.items())).quantize(method=Image.Quantize.MAXCOVERAGE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run_demo(Path(folder), "cpu", 1)
        figure(Path(folder)).save(sys.argv[1], optimize=True)
