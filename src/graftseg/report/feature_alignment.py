"""Features of source and target scans before and after an adaptation, for the adaptation paper's Figure 5."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.preprocessing import Preprocessing
from graftseg.inference.routes import Route
from graftseg.labels.maps import Mask
from graftseg.labels.names import name_key
from graftseg.networks.building import build_network
from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import STRIDE, patch_coordinates, round_to_stride
from graftseg.networks.cycle import Cycle
from graftseg.networks.decoders import input_shape
from graftseg.networks.segmenter import Segmenter
from graftseg.rendering.slices import informative_slices
from graftseg.report.findings import Alignment, Cloud, Point
from graftseg.report.tsne import tsne
from graftseg.runtime.errors import DataError
from graftseg.scans import Scan
from graftseg.scans.modality import is_hounsfield
from graftseg.store.records import Expert
from graftseg.transforms.preprocessing import SOFT_TISSUE, Slicing, incompatibility, normalised

_CASES, _POINTS = 6, 240  # on each side
_POINTS_PER_CASE = 120
_SLICES_PER_STRUCTURE = 2
_UNLIKE_TARGET = 1.5  # a scan nearer than this to the adapted expert may be a target's that it just refused
_MOST_TOKENS = 48  # along a slice's side


class Aligner:
    """Keeps a few points from the first scans on either side of one adaptation.

    The target's scans are those that the adapted expert draws, and the source's those that `start` draws. Features are
    their decoders'. With no `start`, the frozen backbone stands for before, and any scan that is unlike the target's
    and shows its structures is the source's.
    """

    def __init__(self, expert: Expert, start: Expert | None, cache: ModelCache) -> None:
        self.expert, self._start, self._cache, self._rng = expert, start, cache, np.random.default_rng(0)
        self._had_source = bool(expert.adaptation and expert.adaptation.had_source)
        self._names = {name_key(structure.name): structure.name for structure in expert.structures}
        self._cases = [0, 0]
        self._points: list[Point] = []
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []

    def offer(self, route: Route, masks: Callable[[], Iterable[tuple[str, Mask]]]) -> None:
        """`masks` gives the first frame's structures (Z, Y, X), from the labels if there are any."""
        scan, segmentation = route.frames[0], {expert.name for expert in route.owners.values()}
        is_target, views = (
            self.expert.name in segmentation,
            [each.plan.preprocessing for each in (self.expert, self._start) if each],
        )
        distance = next(match.ratio for match in route.matches if match.expert.name == self.expert.name)
        is_source = self._start.name in segmentation if self._start else distance > _UNLIKE_TARGET
        if (
            (is_target or is_source)
            and self._cases[is_target] < _CASES
            and not any(incompatibility(scan, v) for v in views)
        ):
            with contextlib.suppress(DataError):  # a refused scan may have a spacing that no network can be shown
                self._take(scan, masks(), is_target)

    def _take(self, scan: Scan, masks: Iterable[tuple[str, Mask]], is_target: bool) -> None:
        axis = Slicing.of(scan, self.expert.plan.preprocessing).axis
        by_slice: dict[int, list[tuple[str, NDArray[np.float64]]]] = {}
        for name, mask in masks:
            if name_key(name) in self._names and mask.any():
                planes = np.moveaxis(mask, axis, 0)
                areas = np.array([[np.count_nonzero(plane) for plane in planes]])
                for index in informative_slices(areas, min(_SLICES_PER_STRUCTURE, int(np.count_nonzero(areas)))):
                    by_slice.setdefault(index, []).append((self._names[name_key(name)], self._picked(planes[index])))
        for index, picks in by_slice.items():
            at = torch.from_numpy(np.concatenate([places for _, places in picks])).float()
            before = self._features(scan, axis, index, at, is_target, False)
            # An expert that never saw the source is drawn towards it as the first expert sees it.
            is_changed = is_target or self._had_source
            self._after.append(self._features(scan, axis, index, at, is_target, True) if is_changed else before)
            self._before.append(before)
            self._points += [Point(name, is_target) for name, places in picks for _ in places]
        self._cases[is_target] += bool(by_slice)

    def alignment(self) -> Alignment | None:
        """None without scans from both sides."""
        if not all(self._cases):
            return None
        sides = np.array([point.is_target for point in self._points])
        kept = np.concatenate([self._rng.permutation(np.flatnonzero(sides == side))[:_POINTS] for side in (0, 1)])
        points = [self._points[index] for index in kept]
        before, after = (_cloud(torch.cat(features)[kept.tolist()], points) for features in (self._before, self._after))
        return Alignment(
            points, (self._cases[0], self._cases[1]), self._start.name if self._start else None, before, after
        )

    def _picked(self, plane: Mask) -> NDArray[np.float64]:
        """Some of its pixels (points, 2), as x and y from -1 to 1."""
        count = max(_POINTS_PER_CASE // (len(self._names) * _SLICES_PER_STRUCTURE), 1)
        inside = np.flatnonzero(plane)
        rows, columns = np.unravel_index(self._rng.choice(inside, min(count, len(inside)), replace=False), plane.shape)
        places: NDArray[np.float64] = (2 * np.stack([columns, rows], 1) + 1) / plane.shape[::-1] - 1
        return places

    @cached_property
    def _unadapted(self) -> Segmenter:
        cache, expert = self._cache, self.expert
        if self._start:
            return cache.network(self._start)
        return build_network(cache.spec(expert)).frozen({}, cache.compute)

    def _view(self, scan: Scan, axis: int, is_target: bool, is_after: bool) -> Preprocessing:
        """The network's own. But the adapted expert's windows are the target's, so the source gets others."""
        own = (self._start if self._start and not is_after else self.expert).plan.preprocessing
        windows = own.windows
        if not is_target and self._start:
            # The channels differ only where grey pictures stand beside colour ones.
            windows = (self._start.plan.preprocessing.windows * own.channels)[: own.channels]
        elif not is_target:
            windows = (SOFT_TISSUE if is_hounsfield(scan) else None,) * own.channels
        return own.replace(slice_axis=axis, windows=windows)

    @torch.no_grad()
    def _features(self, scan: Scan, axis: int, index: int, at: Tensor, is_target: bool, is_after: bool) -> Tensor:
        """(points, width), at these places in one slice."""
        compute, preprocessing = self._cache.compute, self._view(scan, axis, is_target, is_after)
        network = self._cache.network(self.expert) if is_after else self._unadapted
        slicing = Slicing.of(scan, preprocessing)
        rows, columns = (min(round_to_stride(side) // STRIDE, _MOST_TOKENS) for side in slicing.extent_px)
        slices = normalised(
            scan,
            preprocessing.windows,
            axis,
            (rows * STRIDE, columns * STRIDE),
            slicing.neighbours(index, preprocessing),
        )
        images = slices.transpose(0, 1).flatten(0, 1)[None].to(compute.device)
        places = patch_coordinates(rows, columns)[None].to(compute.device)
        with compute.autocast():
            if (
                isinstance(network, Cycle) and (is_after or self._start) and not is_target
            ):  # G_T knows the source only as G_S translates it
                images = network.source.generate(images, places).translated
            maps = (
                network.logits_and_features(images, places)[1]
                if self._start or is_after
                else torch.cat(network.encode(images, places), 1)
            )
        sampled = F.grid_sample(maps.float().cpu(), at[None, None], padding_mode="border", align_corners=False)
        return sampled[0, :, 0].T


def aligners(cache: ModelCache) -> list[Aligner]:
    """For every adaptation, one for each way of saying "before", the best first."""
    experts = cache.model.experts
    return [
        Aligner(expert, start, cache)
        for place, expert in enumerate(experts)
        if expert.adaptation
        for start in _starts(expert, expert.adaptation.started_from, experts[:place])
    ]


def alignments(all_ways: Sequence[Aligner]) -> dict[str, Alignment]:
    """By the adapted expert's name, where the data had both sides."""
    found: dict[str, Alignment] = {}
    for aligner in all_ways:
        if aligner.expert.name not in found and (alignment := aligner.alignment()):
            found[aligner.expert.name] = alignment
    return found


def _starts(expert: Expert, started_from: str | None, earlier: Sequence[Expert]) -> Sequence[Expert | None]:
    """The expert that gave the first weights. Failing that, the first that learned the same structures, and none."""
    if given := [each for each in earlier if each.name == started_from]:
        return given
    own = {name_key(structure.name) for structure in expert.structures}
    alike = [
        e for e in earlier if own <= {name_key(s.name) for s in e.structures} and not input_shape(e.recipe).is_slab
    ]
    return [*alike[:1], None]


def _cloud(features: Tensor, points: list[Point]) -> Cloud:
    """Points are compared by their cosines, as prototypes are."""
    directions = F.normalize(features, dim=1).numpy()
    names, is_target = np.array([point.structure for point in points]), np.array([p.is_target for p in points])
    nearest = (directions[is_target] @ directions[~is_target].T).argmax(1)
    return Cloud(tsne(directions).tolist(), float(np.mean(names[~is_target][nearest] == names[is_target])))
