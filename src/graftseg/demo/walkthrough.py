"""Learn one task, then another; adapt the first to CT; predict a mixed folder; compare the first task's masks."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from graftseg.demo.phantoms import write_hearts, write_moles
from graftseg.model import Model
from graftseg.runtime.errors import GraftsegError


def run_demo(out: Path | None, device: str | None, threads: int | None, steps: int = 200) -> bool:
    """Return whether each scan found its expert, the unknown one was refused, and the first masks stayed the same."""
    if out and out.exists() and (out.is_file() or any(out.iterdir())):
        raise GraftsegError(f"{out}: this already exists. Name a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        return _run(folder, Model(folder / "clinic", device=device, threads=threads), steps)


def _run(folder: Path, model: Model, steps: int) -> bool:
    print("1. Making synthetic scans: heart volumes by MRI and CT, and photographs of moles.", flush=True)
    hearts, new_hearts = write_hearts(folder / "hearts", 20, 1), write_hearts(folder / "new_hearts", 4, 2)
    moles, new_moles = write_moles(folder / "moles", 40, 3), write_moles(folder / "new_moles", 4, 4)
    cts, new_cts = write_hearts(folder / "cts", 12, 5, ct=True), write_hearts(folder / "new_cts", 4, 6, ct=True)
    inbox = shutil.copytree(new_hearts / "imagesTr", folder / "inbox")
    shutil.copytree(new_moles / "images", inbox, dirs_exist_ok=True)
    for scan in (new_cts / "imagesTr").iterdir():
        shutil.copy(scan, inbox / scan.name.replace("heart", "ct"))
    Image.fromarray(np.indices((200, 200)).sum(0) // 12 % 2 == 0).save(inbox / "stripes.png")

    print("2. Learning hearts.", flush=True)
    model.learn(hearts, name="heart", steps=steps)
    before = model.predict_files(new_hearts / "imagesTr", folder / "masks_before")

    print("3. Learning moles, without the hearts.", flush=True)
    model.learn(moles, name="mole", steps=steps)

    print("4. Adapting the heart expert to CT, without the MRIs or any labelled CT.", flush=True)
    model.adapt(from_expert="heart", target=cts / "imagesTr", name="ct", steps=steps)

    print("5. Predicting a mixed folder of new scans.", flush=True)
    routed = True
    for outcome in model.predict_files(inbox, folder / "masks"):
        name, went = Path(outcome.input).name, ", ".join(outcome.experts) or outcome.status
        print(f"   {name:<24} {went}")
        routed &= went == ("unrecognized" if name == "stripes.png" else name.partition("_")[0])
    for name, data in (("hearts", new_hearts), ("moles", new_moles)):
        print(f"   Dice on the new {name}: {model.evaluate(data).dice:.1f}")
    adapted, unadapted = (model.evaluate(new_cts, expert=expert).dice for expert in (None, "heart"))
    print(f"   Dice on the new CTs: {adapted:.1f}, and {unadapted:.1f} without adapting")

    pairs = [[folder / masks / o.output for masks in ("masks_before", "masks")] for o in before if o.output]
    same = sum(new.exists() and old.read_bytes() == new.read_bytes() for old, new in pairs)
    print(f"6. Heart masks that are identical to those from before the moles: {same} of {len(before)}.")
    return routed and same == len(before)
