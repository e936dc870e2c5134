"""Adapt between abdominal MRI and CT, and measure what docs/benchmarks.md reports.

    python benchmarks/adaptation.py DATA mri learn --minutes 10 --out benchmarks/runs/mri
    python benchmarks/adaptation.py DATA mri source --minutes 10 --out benchmarks/runs/mri-ct
    python benchmarks/adaptation.py DATA mri from --start benchmarks/runs/mri --minutes 10 --out benchmarks/runs/from

The modality that is named has the labels. `learn` is scored on both: on its own it is "supervised on the target" for
the other direction, and on the other "no adaptation". `adapt` is given the other's training images.
"""

import argparse
import json
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from class_level import Step, names_in, training_set
from commands import run

import graftseg
from graftseg.datasets import open_dataset
from graftseg.metrics import dice, score

SETS = {"mri": Step("chaos", (1, 2, 3, 4)), "ct": Step("btcv", (1, 2, 3, 6))}


def scores(model: graftseg.Model, root: Path, step: Step, part: str, cases: int | None) -> dict[str, object]:
    """Return the newest expert's scores on whole scans, and its Dice on only the slices that hold an organ.

    `routed` counts the scans that `predict` would send to it by itself.
    """
    names, expert = names_in(root, step.data), model.experts[-1]
    dataset = open_dataset(root / step.data / part)
    found, routed = defaultdict(lambda: defaultdict(list)), 0
    for case in dataset.cases[:cases]:
        scan, labels = dataset.load(case)
        result = model.predict(case.images[0])
        routed += result.experts == (expert,)
        result = result if result.experts == (expert,) else model.predict(case.images[0], expert=expert)
        has_organ = np.isin(labels.values, step.values).any((1, 2))
        for name, reference in ((names[value], labels.values == value) for value in step.values):
            whole = score(case.name, name, result.layer(name), reference, scan.geometry.spacing_mm)
            found["dice"][name].append(whole.dice)
            found["asd_mm"][name] += [] if whole.asd is None else [whole.asd]
            found["organ_slices"][name].append(dice(result.layer(name)[has_organ], reference[has_organ]))
    means = {metric: {name: fmean(each) for name, each in own.items() if each} for metric, own in found.items()}
    return {metric: round(fmean(own.values()), 2) for metric, own in means.items()} | {
        "structures": {name: round(mean, 2) for name, mean in means["dice"].items()},
        "cases": [round(fmean(each), 1) for each in zip(*found["dice"].values(), strict=True)],
        "routed": routed,
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("labelled", choices=SETS)
    parser.add_argument("way", choices=("learn", "source", "from"))
    parser.add_argument("--start", type=Path, help="an earlier --out, whose newest expert gives the first weights")
    parser.add_argument("--part", default="test", choices=("test", "train"), help="whose labels score the result")
    parser.add_argument("--cases", type=int, help="score only this many cases")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the model and results.json")
    given, options = parser.parse_known_args()  # the rest go to the command
    given.options = options
    given.threads = int(options[options.index("--threads") + 1]) if "--threads" in options else None
    return given


def main() -> None:
    given = parse()
    (other,) = SETS.keys() - {given.labelled}
    model, arguments = graftseg.Model(given.out / "model", threads=given.threads, quiet=True), []
    if given.start:
        shutil.copytree(given.start / "model", model.folder)
        arguments = ["--from" if given.way == "from" else "--replaces", model.experts[-1]]
    with tempfile.TemporaryDirectory() as folder:
        if given.way != "from":
            labelled = training_set(given.data, SETS[given.labelled], Path(folder))
            arguments += ["--source", labelled] if given.way == "source" else [labelled]
        if given.way != "learn":
            arguments += ["--target", given.data / SETS[other].data / "train" / "imagesTr"]
        command = "learn" if given.way == "learn" else "adapt"
        cost = run(command, model.folder, *arguments, "--name", given.out.name, *given.options)
    expert = model.info()["experts"][-1]
    result = {"seconds": cost.seconds, "peak_gb": cost.peak_gb, "steps": expert["training"]["steps"]}
    result |= {
        "adaptation": expert["adaptation"],
        "target": scores(model, given.data, SETS[other], given.part, given.cases),
    }
    if given.way == "learn":
        result["own"] = scores(model, given.data, SETS[given.labelled], given.part, given.cases)
    (given.out / "results.json").write_text(json.dumps(result, indent=1))
    print(given.out.name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
