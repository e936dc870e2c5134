"""Teach one family its structures step by step, and measure what docs/benchmarks.md reports.

    python benchmarks/class_level.py DATA btcv lits --minutes 10 --out benchmarks/runs/paper

Each step is one of STEPS. Those that the model in --out already has are not learned again, so a copy of a folder can
go on in another way. DATA has a folder per set, each with `train/`, `test/images` and `test/labels`.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import nibabel as nib
import numpy as np
from baselines import BASELINES, learn_baseline
from commands import predict, run

import graftseg
from graftseg.datasets import open_dataset
from graftseg.inference.result import Result


@dataclass(frozen=True)
class Step:
    """Some of a set's training cases, in the order of their names, with some of its labels.

    Those that are `merged` become the first of `values`.
    """

    data: str
    values: tuple[int, ...]
    cases: tuple[int, int | None] = (0, None)
    merged: tuple[int, ...] = ()


STEPS = {
    "btcv": Step("btcv", tuple(range(1, 14))),
    "btcv-six": Step("btcv", (1, 2, 3, 6, 7, 8), (0, 12)),
    "btcv-seven": Step("btcv", (4, 5, 9, 10, 11, 12, 13), (12, None)),
    "btcv-liver": Step("btcv", (6,)),
    "lits": Step("lits", (1, 2)),
    "lits-liver": Step("lits", (1,), merged=(2,)),
    "lits-tumour": Step("lits", (2,)),
    "hippocampus": Step("hippocampus", (1, 2)),
    "anterior": Step("hippocampus", (1,)),
    "posterior": Step("hippocampus", (2,)),
}


def training_set(root: Path, step: Step, folder: Path, declared: tuple[int, ...] = ()) -> Path:
    """The step's data in nnU-Net's layout. Other labels become background; those `declared` stay in dataset.json."""
    dataset = open_dataset(root / step.data / "train")
    for part in ("imagesTr", "labelsTr"):
        (folder / part).mkdir(parents=True)
    for case in sorted(dataset.cases, key=lambda case: case.name)[slice(*step.cases)]:
        (folder / "imagesTr" / f"{case.name}_0000.nii.gz").symlink_to(case.images[0].resolve())
        labels = nib.load(case.labels[0])
        values = np.asarray(labels.dataobj).astype(np.uint8)
        values[np.isin(values, step.merged)] = step.values[0]
        kept = nib.Nifti1Image(values * np.isin(values, step.values), labels.affine)
        nib.save(kept, folder / "labelsTr" / f"{case.name}.nii.gz")
    names = {s.name: s.value for s in dataset.structures if s.value in (*step.values, *declared)}
    declaration = {"channel_names": dict(enumerate(dataset.channel_names)), "labels": {"background": 0, **names}}
    (folder / "dataset.json").write_text(json.dumps(declaration | {"file_ending": ".nii.gz"}))
    return folder


def names_in(root: Path, data: str) -> dict[int, str]:
    return {structure.value: structure.name for structure in open_dataset(root / data / "train").structures}


def dice_on_test(model: graftseg.Model, root: Path, data: str, expert: str | None = None) -> dict[str, float]:
    evaluation = model.evaluate(root / data / "test", expert=expert, labels=names_in(root, data))
    for case, reason in evaluation.failures.items():
        print(f"{case} counts as an empty mask: {reason}")
    return {each.structure: round(each.dice, 2) for each in evaluation.structures if each.dice is not None}


def mean_dice(root: Path, step: Step, scores: dict[str, dict[str, float]]) -> float:
    names = names_in(root, step.data)
    return round(fmean(scores[step.data][names[value]] for value in step.values), 2)


def changes(before: list[Result], after: list[Result]) -> dict[str, int]:
    """What became of the voxels that had a label, and how many whole maps are as they were."""
    counts = dict.fromkeys(("kept", "passed_to_nested", "lost", "identical_maps"), 0)
    for old, new in zip(before, after, strict=True):
        if old.voxels is None:
            continue
        values = {name: value for value, name in new.labels.items()}
        outer = np.arange(max(new.labels) + 1)
        outer[[values[name] for name in new.parents]] = [values[name] for name in new.parents.values()]
        was, now = old.voxels[old.voxels > 0], new.voxels[old.voxels > 0]
        counts["kept"] += int((now == was).sum())
        counts["passed_to_nested"] += int(((now != was) & (outer[now] == was)).sum())
        counts["lost"] += int(((now != was) & (outer[now] != was)).sum())
        counts["identical_maps"] += np.array_equal(old.voxels, new.voxels)
    return counts


def cost_of_each(model: Path, scans: list[Path], options: list[str]) -> dict[str, object]:
    costs = [predict(model, [scan], options)[0] for scan in scans]
    seconds = [cost.seconds for cost in costs]
    return {"seconds": seconds, "median_s": median(seconds), "peak_gb": max(cost.peak_gb for cost in costs)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("order", nargs="+", choices=STEPS, metavar="STEP")
    parser.add_argument("--minutes", type=float, nargs="+", help="for every step, or for each")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--replaces", action="store_true", help="each step replaces the first, and does not extend it")
    parser.add_argument("--baseline", choices=BASELINES, help="how the second step is learned, on the first's set")
    parser.add_argument("--time", action="store_true", help="time `predict` on each of the first set's test scans")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the model and results.json")
    return parser.parse_args()


def main() -> None:
    given = parse()
    model = graftseg.Model(given.out / "model", threads=given.threads, quiet=True)
    options = ["--threads", given.threads] if given.threads else []
    first = STEPS[given.order[0]]
    scans = sorted((given.data / first.data / "test" / "images").iterdir())
    sets = list(dict.fromkeys(STEPS[name].data for name in given.order))
    results: dict[str, dict] = {}
    maps = []
    for number, name in enumerate(given.order):
        step, result, scorer = STEPS[name], {}, model
        minutes = given.minutes and given.minutes[number % len(given.minutes)]
        with tempfile.TemporaryDirectory() as folder:
            if number and given.baseline:
                data = training_set(given.data, step, Path(folder), first.values)
                scorer = learn_baseline(given.baseline, model, data, name, minutes, given.steps, given.threads)
            elif name not in model.experts:
                budget = ["--steps", given.steps] if given.steps else ["--minutes", minutes]
                relation = ["--replaces" if given.replaces else "--extends", given.order[0]] if number else []
                data = training_set(given.data, step, Path(folder))
                settings = ["--name", name, "--recipe", given.recipe, *budget, *relation, *options]
                cost = run("learn", model.folder, data, *settings)
                result = {"learn_s": cost.seconds, "learn_gb": cost.peak_gb}
        if name != model.experts[-1]:
            continue
        training = model.info()["experts"][-1]["training"]
        result |= {key: training[key] for key in ("steps", "parameters", "compute", "validation_dice")}
        known = {each for family in model.info()["families"] for each in family["labels"].values()}
        for data in sets:
            if known & set(names_in(given.data, data).values()):
                result[data] = dice_on_test(scorer, given.data, data)
        if number and given.replaces:
            result["by_the_first_expert"] = dice_on_test(model, given.data, step.data, given.order[0])
        result["mean_dice"] = {n: mean_dice(given.data, STEPS[n], result) for n in given.order[: number + 1]}
        maps.append([scorer.predict(scan) for scan in scans] if len(given.order) > 1 else [])
        if len(maps) > 1:
            result["first_sets_voxels"] = changes(*maps[-2:])
        if given.time:
            result["predict"] = cost_of_each(model.folder, scans, options)
        results[name] = result
        (given.out / "results.json").write_text(json.dumps(results, indent=1))
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
