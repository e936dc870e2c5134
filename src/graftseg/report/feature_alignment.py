"""Features of source and target scans before and after an adaptation, as in the adaptation paper's Figure 5."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.preprocessing import Preprocessing
from graftseg.inference.router import Route
from graftseg.labels.maps import Mask
from graftseg.labels.names import name_key
from graftseg.networks.building import build_network
from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import STRIDE, patch_coordinates
from graftseg.networks.cycle import Cycle
from graftseg.networks.decoders import input_shape
from graftseg.networks.segmenter import Segmenter
from graftseg.rendering.slices import informative_slices
from graftseg.report.content import Embedding, FeatureAlignment
from graftseg.report.tsne import tsne
from graftseg.report.viewer_slices import MaskPair
from graftseg.runtime.errors import DataError
from graftseg.scans import Scan
from graftseg.scans.modality import is_hounsfield
from graftseg.store.records import Expert
from graftseg.transforms.preprocessing import SOFT_TISSUE, Slicing, incompatibility, normalised

_CASES_PER_DOMAIN, _POINTS_PER_DOMAIN, _POINTS_PER_CASE = 6, 240, 120
_SLICES_PER_STRUCTURE = 2
_MIN_SOURCE_DISTANCE = 1.5  # A scan that is nearer to the adapted expert may be a target scan that it just refused.
_MAX_SIDE_PX = 48 * STRIDE


class FeatureSampler:
    """Samples decoder features at a few points of the first source and target scans of one adaptation.

    Target scans are those that the adapted `expert` segments, and source scans those that the `baseline` expert
    segments. Without a baseline, the frozen backbone gives the features from before the adaptation, and any scan that
    is unlike the target and shows its structures counts as a source scan.
    """

    def __init__(self, expert: Expert, baseline: Expert | None, cache: ModelCache) -> None:
        self.expert, self._baseline, self._cache, self._rng = expert, baseline, cache, np.random.default_rng(0)
        self._had_source = bool(expert.adaptation and expert.adaptation.had_source)
        self._names = {name_key(structure.name): structure.name for structure in expert.structures}
        self._cases = [0, 0]  # These count the source and the target scans.
        self._points: list[tuple[str, bool]] = []
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []

    def add_case(self, route: Route, masks: Iterable[MaskPair]) -> None:
        """Sample the scan's first frame, if it belongs to a domain that needs more. Otherwise `masks` is not read."""
        scan, running = route.frames[0], {expert.name for expert in route.owners.values()}
        distance = next(match.ratio for match in route.matches if match.expert.name == self.expert.name)
        is_source = self._baseline.name in running if self._baseline else distance > _MIN_SOURCE_DISTANCE
        is_target = self.expert.name in running
        if any(incompatibility(scan, each.plan.preprocessing) for each in (self.expert, self._baseline) if each):
            return
        if (is_target or is_source) and self._cases[is_target] < _CASES_PER_DOMAIN:
            with contextlib.suppress(DataError):  # A refused scan may have a spacing that no network can take.
                self._sample(scan, masks, is_target)

    def alignment(self) -> FeatureAlignment | None:
        """Embed the sampled features, or return None if either domain had no scan."""
        if not all(self._cases):
            return None
        names, is_target = map(np.array, zip(*self._points, strict=True))
        domains = np.flatnonzero(~is_target), np.flatnonzero(is_target)
        kept = np.concatenate([self._rng.permutation(domain)[:_POINTS_PER_DOMAIN] for domain in domains]).tolist()
        before, after = (_embed(torch.cat(f)[kept], names[kept], is_target[kept]) for f in (self._before, self._after))
        baseline = self._baseline.name if self._baseline else None
        return FeatureAlignment([self._points[index] for index in kept], tuple(self._cases), baseline, before, after)

    def _sample(self, scan: Scan, masks: Iterable[MaskPair], is_target: bool) -> None:
        """Keep the features at points inside each structure's reference mask or, if it has none, its predicted one."""
        axis = Slicing.of(scan, self.expert.plan.preprocessing).axis
        by_slice: dict[int, list[tuple[str, NDArray[np.float64]]]] = {}
        for label, predicted, reference in masks:
            if name := self._names.get(name_key(label)):
                mask = (predicted if reference is None else reference).reshape(-1, *scan.geometry.shape)[0]
                planes = np.moveaxis(mask, axis, 0)
                areas = np.array([[np.count_nonzero(plane) for plane in planes]])
                for index in informative_slices(areas, min(_SLICES_PER_STRUCTURE, int(np.count_nonzero(areas)))):
                    by_slice.setdefault(index, []).append((name, self._random_points(planes[index])))
        for index, groups in by_slice.items():
            points = torch.from_numpy(np.concatenate([group for _, group in groups])).float()
            before = after = self._features(scan, axis, index, points, is_target, is_after=False)
            # An expert that never saw source scans was aligned with the baseline's features of them, which stay fixed.
            if is_target or self._had_source:
                after = self._features(scan, axis, index, points, is_target, is_after=True)
            self._before.append(before)
            self._after.append(after)
            self._points += [(name, is_target) for name, group in groups for _ in group]
        self._cases[is_target] += bool(by_slice)

    def _random_points(self, plane: Mask) -> NDArray[np.float64]:
        """Return some of a mask's pixels (points, 2), as x and y from -1 to 1."""
        count = max(_POINTS_PER_CASE // (len(self._names) * _SLICES_PER_STRUCTURE), 1)
        inside = np.flatnonzero(plane)
        rows, columns = np.unravel_index(self._rng.choice(inside, min(count, len(inside)), replace=False), plane.shape)
        points: NDArray[np.float64] = (2 * np.stack([columns, rows], 1) + 1) / plane.shape[::-1] - 1
        return points

    @cached_property
    def _baseline_network(self) -> Segmenter:
        if self._baseline:
            return self._cache.network(self._baseline)
        return build_network(self._cache.spec(self.expert)).frozen({}, self._cache.compute)

    def _preprocessing(self, scan: Scan, is_target: bool, is_after: bool) -> Preprocessing:
        """Return the network's own preprocessing, but with intensity windows that suit a source scan if this is one."""
        own = (self._baseline if self._baseline and not is_after else self.expert).plan.preprocessing
        if is_target:
            return own
        if self._baseline:  # The channels differ only between grey and RGB images.
            return own.replace(windows=(self._baseline.plan.preprocessing.windows * own.channels)[: own.channels])
        return own.replace(windows=(SOFT_TISSUE if is_hounsfield(scan) else None,) * own.channels)

    @torch.no_grad()
    def _features(self, scan: Scan, axis: int, index: int, points: Tensor, is_target: bool, is_after: bool) -> Tensor:
        """Return the features (points, width) at these points of one slice."""
        preprocessing = self._preprocessing(scan, is_target, is_after).replace(slice_axis=axis)
        compute, slicing = self._cache.compute, Slicing.of(scan, preprocessing)
        height, width = (min(side, _MAX_SIDE_PX) for side in slicing.input_px())
        context = slicing.neighbours(index, preprocessing)
        slices = normalised(scan, preprocessing.windows, axis, (height, width), context)
        images = slices.transpose(0, 1).flatten(0, 1)[None].to(compute.device)
        coordinates = patch_coordinates(height // STRIDE, width // STRIDE)[None].to(compute.device)
        network = self._cache.network(self.expert) if is_after else self._baseline_network
        with compute.autocast():
            if is_after or self._baseline:
                if isinstance(network, Cycle) and not is_target:  # G_T only ever sees source scans translated by G_S.
                    images = network.source.generate(images, coordinates).translated
                maps = network.logits_and_features(images, coordinates)[1]
            else:
                maps = torch.cat(network.encode(images, coordinates), 1)
        sampled = F.grid_sample(maps.float().cpu(), points[None, None], padding_mode="border", align_corners=False)
        return sampled[0, :, 0].T


def feature_samplers(cache: ModelCache) -> list[FeatureSampler]:
    """Return a sampler for each adapted expert and each of its possible baselines, the preferred one first."""
    experts = cache.model.experts
    return [
        FeatureSampler(expert, baseline, cache)
        for index, expert in enumerate(experts)
        if expert.adaptation
        for baseline in _baselines(expert, expert.adaptation.started_from, experts[:index])
    ]


def alignments(samplers: Sequence[FeatureSampler]) -> dict[str, FeatureAlignment]:
    """Return each adapted expert's alignment, from the first of its samplers that saw scans of both domains."""
    found: dict[str, FeatureAlignment] = {}
    for sampler in samplers:
        if sampler.expert.name not in found and (alignment := sampler.alignment()):
            found[sampler.expert.name] = alignment
    return found


def _baselines(expert: Expert, started_from: str | None, earlier: Sequence[Expert]) -> Sequence[Expert | None]:
    """Return the expert that gave the first weights, or else the first with the same structures and then None."""
    if initial := [each for each in earlier if each.name == started_from]:
        return initial
    own = {name_key(structure.name) for structure in expert.structures}
    same = [e for e in earlier if own <= {name_key(s.name) for s in e.structures} and not input_shape(e.recipe).is_slab]
    return [*same[:1], None]


def _embed(features: Tensor, names: NDArray[np.str_], is_target: Mask) -> Embedding:
    """Run t-SNE on the features. Like prototypes, they are compared by cosine similarity."""
    directions = F.normalize(features, dim=1).numpy()
    nearest = (directions[is_target] @ directions[~is_target].T).argmax(1)
    return Embedding(tsne(directions).tolist(), float(np.mean(names[~is_target][nearest] == names[is_target])))
