"""Files in and out: one scan in each form, a long DICOM series, and headers that claim too much.

python benchmarks/files.py MODEL SCAN.nii.gz [FORM...]
"""

import gzip
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK

import graftseg
from graftseg.metrics import dice
from graftseg.scans import find_segments, read_scan

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from forms import FORMS, least_dice, on_grid
from scans.builders import patch_header, ramp, save_nifti
from scans.dicom_builders import item, save, slices

SLICES, REPEATS = 500, 3
# The peak is the process's own: what `wait4` reports starts from that of its parent.
REFUSE = """
import re, sys
from graftseg import DataError
from graftseg.scans import read_scan
try:
    read_scan(sys.argv[1])
except DataError:
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


def forms(model: graftseg.Model, scan: str, names: list[str], folder: Path) -> None:
    """Dice against the clean file's mask, in world space; then each file of segments, read back."""
    image = nibabel.load(scan)
    values = image.get_fdata().round().astype(np.int16)
    clean = model.predict(values, affine=image.affine)
    sizes_ml = {v: n * clean.scan.geometry.voxel_ml for v in clean.labels if (n := (clean.voxels == v).sum())}
    for number, name in enumerate(names):
        (outcome,) = model.predict_files(FORMS[name](values, image.affine, folder / str(number)), folder / "out" / name)
        mask = on_grid(folder / "out" / name / outcome.output, clean.scan)
        scores = {value: dice(mask == value, clean.voxels == value) for value in sizes_ml}
        worst, mean = min(scores, key=scores.get), np.mean(list(scores.values()))
        print(
            f"{name}: mean Dice {mean:.2f} (at least {least_dice(name)}); all structures as one "
            f"{dice(mask > 0, clean.voxels > 0):.2f}; lowest {scores[worst]:.2f}, "
            f"for {clean.labels[worst]} of {sizes_ml[worst]:.1f} mL"
        )
    result = model.predict(FORMS["DICOM"](values, image.affine, folder / "series"))
    for ending in (".seg.nrrd", ".seg.dcm", ".rtstruct.dcm"):
        seconds = timed(result.save, path := folder / f"a{ending}")
        same = [np.array_equal(each.mask_on(result.scan), result.layer(each.name)) for each in find_segments(path)]
        print(f"{ending}: written in {seconds:.2f} s; {sum(same)} of {len(same)} structures read back exactly")


def long_series(folder: Path) -> None:
    """Finding, sorting and decoding, from the page cache. Each file has 150 more elements, as a scanner's do."""
    plane = np.random.default_rng(0).integers(0, 3000, (512, 512, 1), np.uint16)
    for number, dataset in enumerate(slices(np.broadcast_to(plane, (512, 512, SLICES)), RescaleIntercept=-1024)):
        block = dataset.private_block(0x0019, "SCANNER", create=True)
        for element in range(150):
            block.add_new(element, "DS", element)
        save(dataset, folder / f"IM{number * 7 % SLICES}")

    def by_itk(folder: Path) -> np.ndarray:
        files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(files))

    ours, itk = np.median([[timed(read, folder) for read in (read_scan, by_itk)] for _ in range(REPEATS)], axis=0)
    print(f"{SLICES} slices of 512 x 512: {ours:.2f} s; SimpleITK alone {itk:.2f} s; ratio {ours / itk:.2f}")


def refusals(folder: Path) -> None:
    """Each in a new process, whose start-up counts."""
    patch_header(save_nifti(folder / "huge.nii", ramp()), dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])
    nrrd = "NRRD0004\ntype: double\nendian: little\ndimension: 3\nsizes: {0} {0} {0}\nencoding: gzip\n\n"
    (folder / "huge.nrrd").write_text(nrrd.format(30000))
    (folder / "hollow.nrrd").write_bytes(nrrd.format(1200).encode() + gzip.compress(bytes(1000)))
    (folder / "bomb.nrrd").write_bytes(nrrd.format(10).encode() + gzip.compress(bytes(2**28), 1))
    (folder / "huge.mha").write_text(
        "NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    for name, claim in {"huge.dcm": item(Rows=65535, Columns=65535), "frames.dcm": item(NumberOfFrames=10**9)}.items():
        dataset = slices(ramp())[0]
        dataset.update(claim)
        save(dataset, folder / name)
    for path in sorted(folder.iterdir()):
        started = time.monotonic()
        peak_mb = int(subprocess.run([sys.executable, "-c", REFUSE, path], capture_output=True, check=True).stdout)
        print(f"{path.name}: refused in {time.monotonic() - started:.2f} s and {peak_mb} MB")


def timed(work, path: Path) -> float:
    started = time.monotonic()
    work(path)
    return time.monotonic() - started


if __name__ == "__main__":
    model_folder, scan_file, *chosen = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        forms(graftseg.Model(model_folder, quiet=True), scan_file, chosen or list(FORMS), Path(scratch, "forms"))
        long_series(Path(scratch, "long"))
        refusals(Path(scratch, "refused"))
