"""Learn data sets one after another through the command line, and measure what docs/benchmarks.md reports.

    python benchmarks/task_level.py DATA --strangers chaos hippocampus btcv --out benchmarks/runs/5min

DATA has a folder per set, each with `train/`, `test/images` and `test/labels`. Run it on an idle machine.
"""

import argparse
import json
from pathlib import Path
from statistics import median

from commands import predict, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["acdc", "isic", "covid"])
    parser.add_argument("--strangers", nargs="*", default=[], help="sets that should be refused")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--threads")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the model and results.json")
    given = parser.parse_args()
    model, options = given.out / "model", ["--threads", given.threads] if given.threads else []

    results: dict[str, dict] = {}
    first_masks = {}
    for name in given.sets:
        train, test = given.data / name / "train", given.data / name / "test"
        budget = ["--minutes", given.minutes, "--recipe", given.recipe]
        learning = run("learn", model, train, "--name", name, *budget, *options)
        expert = json.loads(run("info", model, "--json").output)["experts"][-1]
        scores = json.loads(run("evaluate", model, test, "--json", *options).output)
        results[name] = {
            "learn_s": learning.seconds,
            "learn_gb": learning.peak_gb,
            "steps": expert["training"]["steps"],
            "parameters": expert["training"]["parameters"],
            "expert_mb": round(expert["bytes"] / 1e6, 2),
            **{metric: scores[metric] for metric in ("dice", "hd95", "asd", "surface_dice")},
            "structures": {each["structure"]: each["dice"] for each in scores["structures"]},
            "identical_after": {},
        }
        for earlier, result in results.items():
            cost, cases, masks = predict(model, [given.data / earlier / "test" / "images"], options)
            result["identical_after"][name] = masks == first_masks.setdefault(earlier, masks)
            result |= {
                "scans": len(cases),
                "routed_right": sum(case["experts"] == [earlier] for case in cases),
                "predict_s": cost.seconds,
                "predict_gb": cost.peak_gb,
            }
    for name in given.strangers:
        _, cases, _ = predict(
            model, [given.data / name / "test" / "images", given.data / name / "train" / "imagesTr"], options
        )
        results[name] = {
            "scans": len(cases),
            "unrecognized": sum(c["status"] == "unrecognized" for c in cases),
        }
    results["start_up_s"] = {
        "help": median(run("--help").seconds for _ in range(5)),
        "info": median(run("info", model).seconds for _ in range(5)),
    }
    (given.out / "results.json").write_text(json.dumps(results, indent=1))
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
