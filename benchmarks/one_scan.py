"""Time one scan at a time: as a whole cold command, and through a `Model` that is already warm.

python benchmarks/one_scan.py MODEL SCAN...
"""

import sys
import tempfile
import time

from commands import run

import graftseg

folder, *scans = sys.argv[1:]
model = graftseg.Model(folder)
for scan in scans:
    with tempfile.TemporaryDirectory() as out:
        cold = run("predict", folder, scan, "--out", out)
    model.predict(scan)
    started = time.monotonic()
    result = model.predict(scan)
    warm_s = time.monotonic() - started
    print(f"{scan} ({result.status}): command {cold.seconds} s and {cold.peak_gb} GB, warm {warm_s:.2f} s")
