"""The adaptation paper's ablations and our own, from CT to MRI, and how well the quality estimates track Dice.

    python benchmarks/ablations.py DATA --seeds 0 1 2 --out benchmarks/runs

All runs continue from one network that was trained on the domain-randomised source alone, and are scored on the
labels of the target's training scans. Runs that --out already has are not repeated. The quality estimates are taken
from every run in it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from scipy.stats import spearmanr

from graftseg.store.adaptation import QualityEstimates

BOTH = "similarity = 0.05\ncontrast = 0.02\n"
SOURCE_ONLY = {"style": "teaching = 0\n", "no-style": "teaching = 0\nstyle = 0\n"}
VARIANTS = {
    "neither": ("", "similarity = 0\ncontrast = 0\n"),
    "both": ("", BOTH),
    "similarity": ("", "similarity = 0.05\ncontrast = 0\n"),
    "max": ("", f"{BOTH}top_k = 1\n"),
    "mean": ("", f"{BOTH}top_k = 400\n"),
    "size-25": ("", f"{BOTH}dictionary = 25\n"),
    "size-100": ("", f"{BOTH}dictionary = 100\n"),
    "no-anatomy": ("anatomy = false\n", "similarity = 0\ncontrast = 0\n"),
}


def dice_of(data: Path, out: Path, adaptation: str, prototypes: str, *options: object) -> float:
    if not (out / "results.json").exists():
        out.mkdir(parents=True)
        recipe = (
            f"[schedule]\nbatch = 6\n[adaptation]\nleast_quality = 0\n{adaptation}[adaptation.prototypes]\n{prototypes}"
        )
        (out / "recipe.toml").write_text(recipe)
        options = (*options, "--part", "train", "--cases", 10, "--threads", 1, "--recipe", out / "recipe.toml")
        command = [sys.executable, Path(__file__).with_name("adaptation.py"), data, "ct", "source", "--out", out]
        subprocess.run([*command, *map(str, options)], check=True, stdout=subprocess.DEVNULL)
    return json.loads((out / "results.json").read_text())["target"]["dice"]


def correlations(folder: Path) -> dict[str, float]:
    """Return Spearman's correlation of each quality estimate with Dice, over the structures of every run."""
    runs = [run for file in folder.glob("*/results.json") if (run := json.loads(file.read_text())).get("adaptation")]
    pairs = [
        (QualityEstimates(**estimates), run["target"]["structures"][name])
        for run in runs
        for name, estimates in run["adaptation"]["signs"].items()
    ]
    found = {"runs": len(runs)}
    for key in (*QualityEstimates.model_fields, "quality"):
        values = [(getattr(estimates, key) or 0, dice) for estimates, dice in pairs]
        found[key] = round(float(spearmanr(values).statistic), 2)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    for name, adaptation in SOURCE_ONLY.items():
        print(name, dice_of(given.data, given.out / name, adaptation, "", "--steps", 350), flush=True)
    for name, (adaptation, prototypes) in VARIANTS.items() if given.seeds else ():
        settings = f"teaching = 1\n{adaptation}", prototypes, "--start", given.out / "style", "--steps", 110
        found = [dice_of(given.data, given.out / f"{name}-{s}", *settings, "--seed", s) for s in given.seeds]
        print(f"{name} {fmean(found):.2f} {found}", flush=True)
    print(correlations(given.out))


if __name__ == "__main__":
    main()
