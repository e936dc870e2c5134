"""The experts paper's Table 1 on the default backbone: each task alone, then four orders, stacked and fine-tuned.

Every task gets the same number of steps and a decoder of its own, and is scored once its order has ended. Fine-tuning
trains one set of low-rank updates on and on, so the earlier decoders end up reading the last task's.
"""

import argparse
import functools
import json
import shutil
import time
from pathlib import Path

from safetensors.torch import load, save

from graftseg import Model
from graftseg.config.budget import Budget
from graftseg.networks.cache import ModelCache
from graftseg.runtime.devices import Compute
from graftseg.runtime.progress import Progress
from graftseg.store.folder import Snapshot
from graftseg.store.writing import writing
from graftseg.training.job import Request
from graftseg.training.objectives.supervised import SupervisedObjective
from graftseg.training.pipeline import train_expert

ORDERS = ["acdc isic", "acdc covid", "acdc isic covid", "acdc covid isic"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds the sets")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--threads", type=int)
parser.add_argument("--out", type=Path, required=True)
given = parser.parse_args()
given.out.mkdir(parents=True, exist_ok=True)
STACKED = given.out / "stacked.toml"
STACKED.write_text('[updates]\nstack = "all"\n')


def latest_updates(model: Snapshot) -> dict:
    return {name: each for name, each in load(model.read(model.experts[-1].weights)).items() if "backbone." in name}


@functools.cache
def learned(order: tuple[str, ...], is_stacked: bool) -> Path:
    """Orders that begin alike share that part."""
    if len(order) == 1 and is_stacked:
        return learned(order, False)
    folder, compute = (
        given.out / "-".join(["stacked" if is_stacked else "tuned", *order]),
        Compute.choose(None, given.threads),
    )
    shutil.rmtree(folder, ignore_errors=True)
    if len(order) > 1:
        shutil.copytree(learned(order[:-1], is_stacked), folder)
    with writing(folder) as writer, compute.in_use():

        def objective(network, *others):
            if writer.model.experts and not is_stacked:
                network.load(latest_updates(writer.model))
            return SupervisedObjective(network, *others)

        data, budget = given.data / order[-1] / "train", Budget(None, given.steps, time.monotonic())
        recipe = STACKED if is_stacked else None
        request = Request(budget=budget, labelled=data, name=order[-1], recipe=recipe, objective=objective)
        train_expert(request, ModelCache(writer.draft(), compute), writer, Progress(quiet=True))
    if not is_stacked:
        hand_down(folder)
    return folder


def hand_down(folder: Path) -> None:
    """Give every expert the newest one's updates."""
    with writing(folder) as writer:
        model, experts = writer.model, []
        for expert in model.experts:
            weights = save(load(model.read(expert.weights)) | latest_updates(model))
            experts.append(expert.replace(weights=writer.stage("experts", expert.name, ".safetensors", weights)))
        writer.keep_only(experts)


def dice(folder: Path, task: str, known: dict = {}) -> float:  # noqa: B006 (equal weights are scored once)
    if (weights := Snapshot.open(folder).expert(task).weights) not in known:
        model = Model(folder, threads=given.threads, quiet=True)
        known[weights] = round(model.evaluate(given.data / task / "test", expert=task).dice, 2)
    return known[weights]


table = {"single task": {task: dice(learned((task,), False), task) for task in ORDERS[2].split()}}
for order in ORDERS:
    for way in ("stacked", "fine-tuned"):
        folder = learned(tuple(order.split()), way == "stacked")
        table[f"{order}, {way}"] = {task: dice(folder, task) for task in order.split()}
        (given.out / "results.json").write_text(json.dumps(table, indent=1))
print(json.dumps(table, indent=1))
