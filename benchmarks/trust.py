"""Whether `ok` can be trusted: one model of all ten sets, in two orders. docs/benchmarks.md reports it.

    python benchmarks/trust.py DATA --steps 800 --out benchmarks/runs/trust

DATA has a folder per set, each with `train/`, `test/images` and `test/labels`. Experts that `--out` holds already are
not learned again. The second order learns for `--second-steps`, since routing does not depend on the training.
"""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import nibabel as nib
import numpy as np

from graftseg import Model
from graftseg.datasets import open_dataset
from graftseg.inference.predictor import Predictor
from graftseg.scans import read_scan

SETS = ("isic", "polyps", "covid", "drive", "acdc", "chaos", "hippocampus", "glioma", "btcv", "lits")
ONE_KIND = ("btcv", "lits")
OFTEN_CUT = ("aorta", "esophagus", "inferior_vena_cava")  # by btcv's training scans


def test_scans(data: Path, name: str) -> list[Path]:
    return sorted((data / name / "test" / "images").iterdir())


def grow(model: Model, data: Path, order: tuple[str, ...], steps: int) -> dict[str, dict]:
    """Learn the sets in turn. Each kind's masks are noted when it is complete, and compared at the end."""
    record = model.folder.with_suffix(".json")
    noted = json.loads(record.read_text()) if record.exists() else {}
    for name in order:
        if name not in model.experts:
            model.learn(data / name / "train", name=name, steps=steps * (2 if name == "btcv" else 1))
        if name not in noted and (name not in ONE_KIND or set(ONE_KIND) <= set(model.experts)):
            for each in ONE_KIND if name in ONE_KIND else [name]:
                noted[each] = [digest(model.predict(scan).mask) for scan in test_scans(data, each)]
            record.write_text(json.dumps(noted))
    families = {expert["name"]: expert["family"] for expert in model.info()["experts"]}
    found = {}
    for name in order:
        results = (model.predict(scan) for scan in test_scans(data, name))
        rows = [(r.experts, digest(r.mask), {each.reason for each in r.review}) for r in results]
        found[name] = {
            "family": families[name],
            "scans": len(rows),
            "right_family": sum(bool(experts) and families[experts[0]] == families[name] for experts, _, _ in rows),
            "masks_changed": sum(row[1] != before for row, before in zip(rows, noted[name], strict=True)),
            "to_review": sum(bool(reasons) for *_, reasons in rows),
            "reasons": Counter(reason for *_, reasons in rows for reason in reasons),
        }
    return found


def digest(mask: np.ndarray | None) -> str | None:
    return None if mask is None else sha256(mask.tobytes()).hexdigest()


def accepted(model: Model, scans: list[Path]) -> str:
    """How many of the scans would get a mask."""
    with model._computing() as cache:
        return f"{sum(bool(Predictor(cache).router.route(read_scan(scan)).owners) for scan in scans)} of {len(scans)}"


@contextmanager
def without(model: Model, names: tuple[str, ...], threads: int | None) -> Iterator[Model]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Model(shutil.copytree(model.folder, Path(folder, "model")), threads=threads, quiet=True)
        for name in reversed(model.experts):
            if name in names:
                copy.forget(name)
        yield copy


def of_three(data: Path, name: str, threads: int | None) -> str:
    """How many test scans an expert of the set's first three patients accepts."""
    cases = open_dataset(data / name / "train").cases
    patients = list(dict.fromkeys(case.patient for case in cases))[:3]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "three")
        for path in (Path(str(f)) for c in cases if c.patient in patients for f in (*c.images, *c.labels)):
            link = root / path.parent.name / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
        if (declaration := data / name / "train" / "dataset.json").exists():
            fields = json.loads(declaration.read_text())
            listed = ("training", "test", "numTraining", "numTest")
            (root / declaration.name).write_text(json.dumps({k: v for k, v in fields.items() if k not in listed}))
        model = Model(Path(folder, "model"), threads=threads, quiet=True)
        model.learn(root, name=name, steps=1)
        return accepted(model, test_scans(data, name))


def cut_scans(model: Model, data: Path, cuts: int) -> dict[str, object]:
    """`btcv` test scans, cut to 20 slices or to a third at random heights."""
    rng, counts, absent = np.random.default_rng(0), Counter[str](), []
    for path in test_scans(data, "btcv"):
        image, labels = nib.load(path), np.asarray(nib.load(path.parents[1] / "labels" / path.name).dataobj)
        for length in (20, image.shape[2] // 3) * cuts:
            start = int(rng.integers(image.shape[2] - length + 1))
            result, held = (
                model.predict(image.slicer[:, :, start : start + length]),
                labels[..., start : start + length],
            )
            counts.update(scans=1, accepted=result.status == "ok")
            marked = {each.structure for each in result.review if each.reason == "truncated"}
            for value, name in result.labels.items() if result.status == "ok" else ():
                volume_ml, inside = result.structure(name).sum() * result.scan.geometry.voxel_ml, (held == value).sum()
                if value > labels.max():
                    continue
                if not inside:
                    counts.update(absent=1)
                    absent += [(name, round(float(volume_ml), 1))] * bool(volume_ml > 2)
                elif inside < (labels == value).sum() and name not in OFTEN_CUT:
                    counts.update(
                        cut=1,
                        cut_marked=name in marked,
                        cut_unmarked_over_2_ml=int(name not in marked and volume_ml > 2),
                    )
            counts.update(aorta_marked="aorta" in marked)
    return {**counts, "absent_over_2_ml": absent}


def healthy_crops(model: Model, data: Path, name: str) -> Counter[str]:
    """The largest of a few random crops of each test image that holds no lesion, down to a sixth of its side."""
    rng, counts, dataset = np.random.default_rng(0), Counter[str](), open_dataset(data / name / "test")
    for case in dataset.cases:
        scan, labels = dataset.load(case)
        shape = np.array(labels.values.shape[1:])
        for share in np.linspace(0.5, 1 / 6, 60):
            size = (share * shape).astype(int)
            box = tuple(
                slice(start, start + side) for start, side in zip(rng.integers(shape - size), size, strict=True)
            )
            if not labels.values[0][box].any():
                crop = np.moveaxis(scan.pixels[:, 0][:, *box], 0, -1)
                routed, chosen = model.predict(crop), model.predict(crop, expert=name)
                counts.update(crops=1, empty_by_its_expert=not chosen.mask.any())
                counts.update(["refused" if routed.mask is None else "lesion" if routed.mask.any() else "empty"])
                break
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=800, help="for each set, and twice as many for btcv")
    parser.add_argument("--second-steps", type=int, default=60)
    parser.add_argument("--orders", nargs="+", default=["first", "second"], choices=["first", "second"])
    parser.add_argument("--cuts", type=int, default=4, help="of each length, for each scan")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the models and the results")
    given = parser.parse_args()
    data, threads = given.data, given.threads
    given.out.mkdir(parents=True, exist_ok=True)

    for which in given.orders:
        order, steps = (SETS, given.steps) if which == "first" else (SETS[::-1], given.second_steps)
        model = Model(given.out / which, threads=threads, quiet=True)
        results = grow(model, data, order, steps)
        for name in SETS:
            with without(model, ONE_KIND if name in ONE_KIND else (name,), threads) as others:
                results[name]["accepted_by_unrelated"] = accepted(others, test_scans(data, name))
        later = max(ONE_KIND, key=order.index)
        with without(model, (later,), threads) as others:
            results[later]["accepted_by_other_hospital"] = accepted(others, test_scans(data, later))
        if which == "first":
            for name in SETS:
                results[name]["dice"] = round(model.evaluate(data / name / "test", expert=name).dice, 2)
            results["btcv"]["cuts"] = cut_scans(model, data, given.cuts)
            for name in ("isic", "polyps", "covid"):
                results[name]["healthy_crops"] = healthy_crops(model, data, name)
        else:
            for name in SETS:
                results[name]["accepted_by_expert_of_three"] = of_three(data, name, threads)
        (given.out / f"{which}-results.json").write_text(json.dumps(results, indent=1))
        print(which, *(f"{name}: {json.dumps(each)}" for name, each in results.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
