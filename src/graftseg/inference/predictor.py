"""From one scan to its result: route it, run the experts that are needed, and join their maps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from graftseg.config.overrides import Overrides
from graftseg.inference.orientation import AS_STORED, Reorientation, segment_in_best_orientation
from graftseg.inference.refusal import refusal_message
from graftseg.inference.result import Result
from graftseg.inference.review import Review, review_reasons
from graftseg.inference.router import Route, Router
from graftseg.inference.segmenting import InferenceOptions
from graftseg.inference.shared_passes import forward_passes
from graftseg.labels.hierarchy import nearest_among
from graftseg.labels.names import name_key
from graftseg.networks.cache import ModelCache
from graftseg.postprocessing.hosts import hosts_in_scan, without_lesions_of_absent_organs
from graftseg.postprocessing.joining import join
from graftseg.postprocessing.segmentation import Segmentation, StructureMasks
from graftseg.routing.features import ScanMetadata
from graftseg.runtime.errors import DataError, GraftsegError, is_out_of_memory
from graftseg.scans import Scan
from graftseg.store.records import Expert, family_parents, organ_priors

Frames = Sequence[Mapping[str, Segmentation]]
"""For each frame of a scan, the segmentation that contains each structure."""


class Predictor:
    """Segments scans with one snapshot of a model.

    Args:
        cache: The model, on its device.
        expert: The name of the one expert to run. The router is then bypassed.
        structures: The structures to segment. Only their experts run.
        quality: "fast", or "best" for test-time augmentation.
        probabilities: Whether results keep each structure's probabilities.
        settings: Overrides for keys of each expert's plan.
    """

    def __init__(
        self,
        cache: ModelCache,
        expert: str | None = None,
        structures: Sequence[str] | None = None,
        quality: str = "fast",
        probabilities: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if quality not in ("fast", "best"):
            raise GraftsegError(f"--quality is '{quality}'. Give fast or best.")
        self.options = InferenceOptions(quality == "best", probabilities)
        self.overrides = Overrides.for_prediction(settings or {})
        model = replace(cache.model, experts=tuple(_overridden(each, self.overrides) for each in cache.model.experts))
        if not model.experts:
            raise GraftsegError(f"{model.folder} has no expert yet. `graftseg learn` adds one.")
        self.expert = None if expert is None else model.expert(expert)
        self.cache = cache.of(model)
        self.router = Router(self.cache, self.expert)
        self.candidates = (self.expert,) if self.expert else model.experts
        for key in self.overrides.values:
            if all(key.startswith(_unsuited_keys(each, self.overrides)) for each in self.candidates):
                raise GraftsegError(
                    f"--set {key}: this would have no effect on {expert or 'any expert'}. Leave it out."
                )
        known = {name_key(s.name): s.name for each in self.candidates for s in each.structures}
        if unknown := [name for name in structures or () if name_key(name) not in known]:
            raise GraftsegError(
                f"No structure '{unknown[0]}' in {expert or model.folder}. It has: {', '.join(known.values())}."
            )
        self.wanted = {name_key(name) for name in structures} if structures else set(known)

    def predict(self, scan: Scan, route: Route | None = None) -> Result:
        """Route the scan, segment it with each expert that is needed, join their maps, and list what needs review."""
        route = route or self.router.route(scan)
        distances = {match.expert.name: round(match.ratio, 3) for match in route.matches if match.distance}
        if not route.owners:
            return Result("unrecognized", scan, distances=distances, message=refusal_message(route))
        owners = {name: expert for name, expert in route.owners.items() if name_key(name) in self.wanted}
        if not owners:
            raise DataError(f"This scan belongs to family '{route.family}', which has none of those structures.")

        family = [self.expert] if self.expert else self.cache.model.family(route.family)
        values = {name: next(s.value for s in e.structures if s.name == name) for name, e in owners.items()}
        parents = family_parents(family)
        try:
            orientation, frames = self._segment(owners, route, parents)
            hosts = hosts_in_scan(StructureMasks(_by_structure(frames), parents), family)
            if all(expert.plan.postprocessing.cleanup for expert in owners.values()):
                frames = [without_lesions_of_absent_organs(frame, parents, hosts) for frame in frames]
            # Structures claim voxels in the order in which the family learned them, whoever segments them now.
            runs = [list(names) for _, names in groupby(owners, lambda name: owners[name].name)]
            maps = [join([frame[run[0]] for run in runs], runs, values, parents, hosts) for frame in frames]
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise DataError(f"A scan of {scan.geometry} does not fit in memory here. Crop or split it.") from error

        around = {inner: nearest_among(outer, values, parents) for inner, outer in parents.items()}
        return Result(
            "ok",
            scan,
            voxels=maps[0] if len(maps) == 1 else np.stack(maps),
            experts=tuple(dict.fromkeys(expert.name for expert in owners.values())),
            labels=dict(sorted((value, name) for name, value in values.items())),
            parents={inner: outer for inner in values if (outer := around.get(inner))},
            distances=distances,
            hosts={inner: outers for inner, outers in hosts.items() if inner in values and values.keys() & outers},
            own_masks=StructureMasks(_by_structure(frames), parents, hosts),
            review=_review(route, orientation, owners, frames),
        )

    def _segment(
        self, owners: Mapping[str, Expert], route: Route, parents: Mapping[str, str]
    ) -> tuple[Reorientation, Frames]:
        """Run the `owners`. Return the orientation that the anatomy shows, and the segmentations on the scan's grid."""
        serving = {expert.name for expert in route.owners.values()}
        # A replacement has no effect on the scans that it leaves to others.
        present = [expert for expert in self.candidates if not expert.replaces or expert.name in serving]
        needed = forward_passes(list({expert.name: expert for expert in owners.values()}.values()), present)
        # The first pass that has organs decides the orientation for all.
        needed.sort(key=lambda group: not organ_priors(group.experts[0].heads, parents))
        orientation = route.orientation
        by_expert: dict[str, list[Segmentation]] = {}
        for group in needed:
            loaded = group.load(route.owners, parents, self.cache)
            if group is needed[0]:
                lead = group.experts[0]
                orientation, first = segment_in_best_orientation(
                    route.frames[0], orientation, lead, loaded, self.options
                )
            else:
                first = loaded.segment(orientation.apply(route.frames[0]), self.options)
            found = [first, *(loaded.segment(orientation.apply(frame), self.options) for frame in route.frames[1:])]
            found = found if orientation == AS_STORED else [each.transformed(orientation.undo) for each in found]
            by_expert |= {expert.name: found for expert in group.experts}
        by_frame = zip(*(by_expert[owner.name] for owner in owners.values()), strict=True)
        return orientation, [dict(zip(owners, segmentations, strict=True)) for segmentations in by_frame]


def _by_structure(frames: Frames) -> dict[str, list[Segmentation]]:
    return {name: [frame[name] for frame in frames] for name in frames[0]}


def _review(
    route: Route, orientation: Reorientation, owners: Mapping[str, Expert], frames: Frames
) -> tuple[Review, ...]:
    """List the reasons to review the mask: first those about the whole scan, then those about each structure."""
    found = [Review(reason="reoriented")] * (orientation != AS_STORED)
    if route.matches:
        is_unusual = not route.is_usual and orientation == route.orientation
    else:  # an expert was chosen, so only the modality is known
        is_hounsfield = ScanMetadata.of(route.frames[0]).hounsfield
        is_unusual = any(expert.acceptance.hounsfield not in (None, is_hounsfield) for expert in owners.values())
    found += [Review(reason="unusual_scan")] * is_unusual
    for name, expert in owners.items():
        for frame in frames:
            found += [Review(structure=name, reason=each) for each in review_reasons(name, expert, frame[name])]
    return tuple(dict.fromkeys(found))


def _overridden(expert: Expert, overrides: Overrides) -> Expert:
    """Apply the overrides that suit this expert, since a model may hold experts of many kinds."""
    unsuited = _unsuited_keys(expert, overrides)
    return expert.replace(plan=overrides.apply(expert.plan, skipping=unsuited)) if overrides.values else expert


def _unsuited_keys(expert: Expert, overrides: Overrides) -> tuple[str, ...]:
    """Return the beginnings of the keys that could have no effect on this expert."""
    plan, names = expert.plan, {None, *expert.head_names}
    has_roi = overrides.get("inference.roi", plan.inference.roi)
    frame = overrides.get("inference.roi.frame", has_roi.frame if has_roi else ())
    suits = {
        "preprocessing.pixel_mm": not plan.preprocessing.is_2d,
        "preprocessing.side_px": plan.preprocessing.is_2d,
        "inference.roi.": has_roi,
        "inference.roi": names.issuperset(frame),
        "inference.normalising_organ": has_roi and overrides.get("inference.normalising_organ", None) in names,
    }
    return tuple(key for key, does_suit in suits.items() if not does_suit)
