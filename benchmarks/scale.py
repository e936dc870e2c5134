"""Each command and its Python call, on small and large inputs. Run it on an idle machine.

The large inputs are made from the test scans, or are synthetic. The models are those that versus.py and task_level.py
leave. A call is timed in a process that has made one already, so it leaves out what starting up costs. For one
scan it is `Model.predict`, which writes no file.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import torch
from commands import run
from PIL import Image
from safetensors.torch import load, save
from torch.nn import functional as F

import graftseg
from graftseg.demo.phantoms import write_moles
from graftseg.store.folder import Snapshot
from graftseg.store.writing import writing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds the sets")
parser.add_argument("--hearts", type=Path, required=True, help="a model of acdc alone")
parser.add_argument("--organs", type=Path, required=True, help="a model of btcv")
parser.add_argument("--skin", type=Path, required=True, help="a model with isic")
parser.add_argument(
    "--parts", nargs="+", default=["voxels", "pictures", "cine", "families", "cases", "structures", "others"]
)
parser.add_argument("--out", type=Path, required=True, help="where the inputs are made, once")
given = parser.parse_args()
given.out.mkdir(parents=True, exist_ok=True)
rng = np.random.default_rng(0)


def scans(name: str) -> list[Path]:
    return sorted((given.data / name / "test/images").iterdir())


def made(name: str, make: Callable[[Path], object]) -> Path:
    if not (path := given.out / name).exists():
        make(path)
    return path


def timed(title: str, command: Callable[[Path], list], call: Callable[[Path], object] | None, repeats: int = 1) -> None:
    """Both are given an empty folder."""
    commands, calls = [], []
    for _ in range(repeats):
        with TemporaryDirectory() as first, TemporaryDirectory() as second:
            commands.append(run(*command(Path(first))))
            started = time.monotonic()
            if call:
                call(Path(second))
                calls.append(time.monotonic() - started)
    seconds, peak_gb = median(each.seconds for each in commands), max(each.peak_gb for each in commands)
    called = f"{median(calls):.2f} s" if calls else ""
    print(f"| {title} | {seconds:.2f} s | {peak_gb:.2f} GB | {called} |", flush=True)


def predicting(title: str, folder: Path, path: Path, expert: str | None = None, repeats: int = 1) -> None:
    model, options = graftseg.Model(folder, quiet=True), ["--expert", expert] if expert else []
    if repeats > 1:
        model.predict(path)

    def call(_: Path) -> None:
        assert model.predict(path, expert=expert).status == "ok"

    timed(f"`predict`, {title}", lambda out: ["predict", folder, path, "--out", out, *options], call, repeats)


def enlarged(path: Path, shape: tuple[int, int, int], copies: int = 1) -> None:
    """With a scanner's noise. `copies` repeats the scan's last slices beyond both ends, for a longer body."""
    image = nib.load(scans("btcv")[1])
    values = image.get_fdata(dtype=np.float32).T
    ends = len(values) * (copies - 1) // 2
    values = np.concatenate(
        [np.resize(values[:8], (ends, *values.shape[1:])), values, np.resize(values[-8:], (ends, *values.shape[1:]))]
    )
    large = F.interpolate(torch.from_numpy(values)[None, None], shape[::-1], mode="trilinear")[0, 0]
    for each in large:
        each.add_(torch.randn(each.shape), alpha=8)
    affine = image.affine @ np.diag([*np.divide(values.shape[::-1], shape), 1])
    nib.Nifti1Image(large.short().numpy().T, affine).to_filename(path)


def voxels() -> None:
    for shape, copies in (((512, 512, 100), 1), ((512, 512, 1000), 1), ((512, 512, 1000), 3)):
        title = " x ".join(map(str, shape)) + " CT" + " of a whole body's length" * (copies > 1)
        predicting(
            title,
            given.organs,
            made(f"ct-{shape[2]}-{copies}.nii.gz", partial(enlarged, shape=shape, copies=copies)),
            "btcv",
        )


def pictures() -> None:
    predicting("one picture", given.skin, scans("isic")[0], repeats=5)
    photograph = made("photo.jpg", lambda path: Image.open(scans("isic")[0]).resize((4000, 3000)).save(path))
    predicting("a 4000 x 3000 photograph", given.skin, photograph, repeats=3)


def cine() -> None:
    first, second = (nib.load(path) for path in scans("acdc")[:2])
    frames = np.stack([each.get_fdata(dtype=np.float32) for each in (first, second) * 15], -1)
    series = made("cine.nii.gz", nib.Nifti1Image(frames, first.affine).to_filename)
    predicting("a cine series of 30 frames", given.hearts, series)


def with_strangers(folder: Path) -> None:
    """Nineteen older families for volumes, with as many supports as the hearts. They are compared with, and refuse."""
    home = Snapshot.open(given.hearts)
    (expert,) = home.experts
    own = load(home.read(expert.acceptance.supports))

    def unrelated(features: torch.Tensor) -> torch.Tensor:
        return F.normalize(torch.randn(features.shape[1]) + 0.1 * torch.randn(features.shape)).to(features)

    with writing(folder) as writer:
        for file in expert.files:
            writer.stage(Path(file.path).parent.name, Path(file.path).stem[:-13], ".safetensors", home.read(file))
        strangers = []
        for name in (f"other{number}" for number in range(19)):
            supports = save(own | {key: unrelated(own[key]) for key in ("supports", "slices")})
            changes = {"supports": writer.stage("experts", name, ".safetensors", supports)}
            strangers.append(expert.replace(name=name, family=name, acceptance=expert.acceptance.replace(**changes)))
        writer.commit(*strangers, expert)


def families() -> None:
    for title, folder in (("1 family", given.hearts), ("20 families", made("families", with_strangers))):
        predicting(f"a heart, {title}", folder, scans("acdc")[0], repeats=7)


def using(title: str, data: Path, images: Path, with_calls: bool = True) -> None:
    """Every command in turn, on a model of this data."""
    folder, masks = (given.out / f"{data.name}-{kind}" for kind in ("model", "masks"))
    for each in (folder, masks):
        shutil.rmtree(each, ignore_errors=True)
    model = partial(graftseg.Model, quiet=True)
    steps = {
        "`check`": (["check", data], lambda _: graftseg.check(data)),
        "`learn --steps 30`": (
            ["learn", folder, data, "--name", "new", "--steps", 30],
            lambda out: model(out).learn(data, name="new", steps=30),
        ),
        "`predict`": (
            ["predict", folder, images, "--out", masks, "--expert", "new"],
            lambda out: model(folder).predict_files(images, out, expert="new"),
        ),
        "`evaluate` on masks": (["evaluate", masks, data], lambda _: graftseg.evaluate_masks(masks, data, quiet=True)),
    }
    for name, (command, call) in steps.items():
        timed(f"{name}, {title}", lambda _, command=command: command, call if with_calls else None)


def others() -> None:
    folder, model, file = given.hearts, graftseg.Model(given.hearts, quiet=True), given.out / "acdc.graft"
    timed("`info`", lambda _: ["info", folder], lambda _: model.info())
    timed("`export`", lambda _: ["export", folder, "acdc", "--out", file], lambda _: model.export("acdc", file))
    timed("`import`", lambda out: ["import", out, file], lambda out: graftseg.Model(out).import_expert(file))
    page = lambda out: out / "report.html"  # noqa: E731
    timed("`report`, no data", lambda out: ["report", folder, "--out", page(out)], lambda out: model.report(page(out)))


def cases() -> None:
    for count in (500, 5000):
        data = made(f"moles-{count}", partial(write_moles, count=count, seed=0, side=32))
        using(f"{count} pictures of 40 x 32", data, data / "images", with_calls=count < 1000)


def write_blocks(folder: Path) -> None:
    """Volumes of 128 x 128 x 40 with a hundred blocks, each as bright as no other."""
    for kind in ("imagesTr", "labelsTr"):
        (folder / kind).mkdir(parents=True)
    for number in range(8):
        labels = np.pad(
            np.kron(np.arange(1, 101, dtype=np.uint8).reshape(5, 5, 4), np.ones((20, 20, 8), np.uint8)),
            [(14, 14), (14, 14), (4, 4)],
        )
        labels = np.roll(labels, rng.integers(-4, 5, 3), (0, 1, 2))
        image = (labels * 37.0 % 101 + rng.normal(0, 3, labels.shape)).astype(np.int16)
        for name, array in ((f"imagesTr/block_{number}_0000", image), (f"labelsTr/block_{number}", labels)):
            nib.Nifti1Image(array, np.diag([2, 2, 3, 1])).to_filename(folder / f"{name}.nii.gz")
    names = {"background": 0} | {f"block{value}": value for value in range(1, 101)}
    (folder / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "MRI"}, "labels": names, "file_ending": ".nii.gz"})
    )


def structures() -> None:
    data = made("blocks", write_blocks)
    using("8 volumes with 100 structures", data, data / "imagesTr")


for part in given.parts:
    globals()[part]()
