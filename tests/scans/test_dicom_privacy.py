"""Warnings that quote patients' tags never reach the user, and the process's warning filters stay as they are."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import highdicom  # noqa: F401 (its import must not count as a change to the filters)
import pydicom
import pytest
from scans.builders import ramp
from scans.dicom_builders import save_all, slices

from graftseg.scans import Segment, find_segments, read_scan, write_segments
from graftseg.scans.dicom.privacy import without_warnings

BAD_UID = "1.02.SECRET"


def warn_in_pydicom():
    pydicom.uid.UID(BAD_UID)


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm"])
def test_malformed_patient_tags_give_no_warning_and_leave_the_filters_unchanged(tmp_path, ending):
    tags = {"PatientName": "Secret", "PatientID": "SECRET" * 20, "PatientBirthDate": "1947-03-11"}
    with pytest.warns(UserWarning):
        series = slices(ramp(9, 7, 5), StudyInstanceUID=BAD_UID, FrameOfReferenceUID=BAD_UID, **tags)
        folder, path = save_all(series, tmp_path / "ct"), tmp_path / f"a{ending}"

    with warnings.catch_warnings(record=True, action="always") as shown:
        filters = list(warnings.filters)
        scan = read_scan(folder)
        mask = scan.pixels[0] > 100
        write_segments([Segment("a", 1, (250, 0, 0), mask.copy)], scan, path)
        (segment,) = find_segments(path)
        assert (segment.mask_on(scan) == mask).all()
        assert not shown
        assert warnings.filters == filters
        assert pydicom.dcmread(path).StudyInstanceUID == BAD_UID
        assert any("SECRET" in str(warning.message) for warning in shown)  # The caller's own use still warns.


def test_other_threads_keep_their_warnings():
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(1) as pool, without_warnings():
        warn_in_pydicom()
        with pytest.raises(UserWarning, match="SECRET"):
            pool.submit(warn_in_pydicom).result()


def test_overlapping_calls_are_all_silent_and_restore_the_filters():
    def call(_):
        for _ in range(200):
            with without_warnings():
                warn_in_pydicom()

    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        filters = list(warnings.filters)
        list(pool.map(call, range(8)))
        assert warnings.filters == filters


def test_warnings_are_silenced_where_python_keeps_filters_per_context():
    program = f"""
import warnings
from pydicom.uid import UID
from graftseg.scans.dicom.privacy import without_warnings
with warnings.catch_warnings(action="error"), without_warnings():
    UID({BAD_UID!r})
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHON_CONTEXT_AWARE_WARNINGS": "1"}, check=True)
