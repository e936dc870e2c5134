"""Reading the unlabelled scans: a first look for the plan, then the cache."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graftseg.config.budget import Budget
from graftseg.config.plan import View
from graftseg.datasets import Case, find_unlabelled, read_each
from graftseg.datasets.inputs import MAX_CHANNEL_FILES
from graftseg.networks.cache import Library
from graftseg.routing.calibration import Calibration
from graftseg.routing.router import Match, match_all
from graftseg.runtime.errors import DataError
from graftseg.runtime.progress import Progress
from graftseg.scans import Geometry, Scan, read_scan
from graftseg.scans.modality import acquired_axis, is_hounsfield
from graftseg.training.preparation import after_reading
from graftseg.training.reading import shuffled
from graftseg.transforms.label_codes import Coded
from graftseg.transforms.preprocessing import Slicing, misfit
from graftseg.transforms.slice_cache import Entry, SliceCache

_FIRST_LOOK_CASES = 12
_LEAST_CASES = 5
_FIRST_LOOK_SHARE, _READING_SHARE = 0.02, 0.12
_FRAMES = 3  # of a time series
_STEP_PX = 4.0  # between the slices that are kept, where no neighbours are shown


@dataclass(frozen=True)
class Glimpse:
    """One target scan, as far as the plan and the placement need it."""

    case: Case
    geometry: Geometry
    is_picture: bool
    axis: int
    hounsfield: tuple[bool, ...]
    verdict: list[Match]


@dataclass(frozen=True)
class Target:
    """`cases` are shuffled."""

    cases: Sequence[Case]
    library: Library

    @classmethod
    def open(cls, path: Path, structures: Collection[str], library: Library) -> Target:
        return cls(shuffled(find_unlabelled(path, structures)), library)

    def scans(self, problems: list[str]) -> Iterator[tuple[Case, Scan]]:
        """A long fourth axis is time, and gives a few frames. A short one is channels."""
        read = read_each(lambda case: read_scan(case.images), self.cases, min(self.library.compute.threads, 2))
        for case, scan in zip(self.cases, read, strict=True):
            if isinstance(scan, DataError):
                problems.extend(scan.problems)
            elif scan.may_be_time and len(scan.pixels) > MAX_CHANNEL_FILES:
                frames = scan.frames()
                yield from ((case, frames[len(frames) * index // _FRAMES]) for index in range(_FRAMES))
            else:
                yield case, replace(scan, may_be_time=False)

    def first_look(self, budget: Budget, calibration: Calibration) -> list[Glimpse]:
        glimpses: list[Glimpse] = []
        problems: list[str] = []
        until_s = budget.elapsed_s + budget.share_s(_FIRST_LOOK_SHARE)
        for case, scan in self.scans(problems):
            hounsfield = tuple(is_hounsfield(scan, channel) for channel in range(len(scan.pixels)))
            calibration.add(case, scan, case.patient)
            verdict = match_all(scan, self.library)
            glimpses.append(Glimpse(case, scan.geometry, scan.is_picture, acquired_axis(scan), hounsfield, verdict))
            if not problems and len(glimpses) >= (_LEAST_CASES if budget.elapsed_s > until_s else _FIRST_LOOK_CASES):
                break
        if problems:
            raise DataError(problems)
        return glimpses

    def prepare(
        self, cache: SliceCache, structures: int, calibration: Calibration, budget: Budget, progress: Progress
    ) -> list[Entry]:
        """Cache every scan, with all its labels unknown, or as many as leave most of the budget for training."""
        entries: list[Entry] = []
        problems: list[str] = []
        read: set[Case] = set()
        until_s = budget.elapsed_s + budget.share_s(_READING_SHARE)
        with progress.task("Reading the target") as update:
            for case, scan in self.scans(problems):
                if reason := misfit(scan, cache.view):
                    problems.append(f"{case.images[0]}: does not fit the plan made from the other scans: {reason}.")
                if problems:  # the rest are read only to list them all
                    continue
                calibration.add(case, scan, case.patient)
                thinned = _thinned(scan, cache.view)
                entries.append(cache.add(thinned, Coded.unknown(thinned.geometry.shape, structures)))
                read.add(case)
                update(len(read) / len(self.cases), f"{len(read)} of {len(self.cases)} scans")
                if len(read) >= _LEAST_CASES and (budget.elapsed_s > until_s or cache.is_full):
                    break
        if problems:
            raise DataError(problems)
        after_reading(len(read), len(self.cases), cache, budget, progress)
        return entries


def _thinned(scan: Scan, view: View) -> Scan:
    """Without the slices that lie closer together than the network looks, since the teacher draws on all."""
    slicing = Slicing.of(scan, view)
    step_mm = min((mm for mm in view.context_mm if mm > 0), default=_STEP_PX * (view.pixel_mm or 0))
    steps = [1, 1, 1]
    steps[slicing.axis] = max(int(step_mm / slicing.gap_mm), 1)
    pixels = scan.pixels[:, :: steps[0], :: steps[1], :: steps[2]]
    z, y, x = pixels.shape[1:]
    return replace(scan, pixels=pixels, geometry=Geometry((z, y, x), scan.geometry.affine @ np.diag([*steps, 1.0])))
