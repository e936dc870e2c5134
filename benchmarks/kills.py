"""Kill a writer at random moments, and check that the model opens and predicts as before or as after.

    python benchmarks/kills.py MODEL SCAN...

The model's newest expert is taken off a copy, and written to it again. One of the scans should be that expert's.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import graftseg
from graftseg.store.folder import MANIFEST, Snapshot
from graftseg.store.records import Manifest
from graftseg.store.writing import writing


def write_newest(whole: Snapshot, folder: Path, lifetime_s: float | None) -> float:
    """In a child process, which is killed after `lifetime_s`. Returns the seconds that it lived."""
    expert, (ready, told) = whole.experts[-1], os.pipe()
    if not (child := os.fork()):
        with writing(folder) as writer:
            for file in expert.own_files:
                writer.stage("experts", Path(file.path).stem.rpartition("-")[0], ".safetensors", whole.read(file))
            os.write(told, b".")
            writer.commit(expert)
        os._exit(0)
    os.close(told)
    os.read(ready, 1)
    started = time.monotonic()
    if lifetime_s is None:
        os.read(ready, 1)  # until the child ends
    else:
        time.sleep(lifetime_s)
    lived_s = time.monotonic() - started
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os.close(ready)
    return lived_s


def answers(folder: Path, scans: list[Path]) -> list[object]:
    model = graftseg.Model(folder, threads=1)
    return [model.experts, *(None if (mask := model.predict(scan).mask) is None else mask.tobytes() for scan in scans)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("--kills", type=int, default=200)
    given = parser.parse_args()
    whole, rng, counts = Snapshot.open(given.model), random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        start = shutil.copytree(given.model, Path(scratch, "start"))
        (start / MANIFEST).write_text(Manifest(experts=whole.manifest.experts[:-1]).model_dump_json())
        with writing(start):  # which removes the files that no expert uses
            pass
        copies = [shutil.copytree(start, Path(scratch, str(n)), copy_function=os.link) for n in range(given.kills + 5)]
        write_s = sorted(write_newest(whole, copies.pop(), None) for _ in range(5))[2]
        for copy in copies:  # all before torch starts its threads, which a fork does not survive
            write_newest(whole, copy, rng.uniform(0, write_s))
        before, after = answers(start, given.scans), answers(given.model, given.scans)
        for copy in copies:
            now = answers(copy, given.scans)
            counts["as before" if now == before else "as after" if now == after else "WRONG"] += 1
            counts["left unfinished files"] += (
                now == before and len(list(copy.rglob("*"))) > len(list(start.rglob("*"))) + 1
            )
    print(f"A write takes {1000 * write_s:.0f} ms.", dict(counts))


if __name__ == "__main__":
    main()
