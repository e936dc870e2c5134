"""Checking imported experts before they are stored. The router asks each about every scan, so one fault stops all.

The schemas in `store/records.py` and `config/` check single fields. The checks here relate several fields, or are
stricter than `learn` is, and so must not keep a stored model from opening.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from graftseg.datasets.structures import MAX_LABEL_VALUE
from graftseg.labels.names import name_key
from graftseg.networks.building import build_network
from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import STRIDE, patch_coordinates
from graftseg.routing.features import encode
from graftseg.routing.placement import check_spelling
from graftseg.routing.supports import supports_of
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import GraftsegError
from graftseg.scans.limits import MAX_STRUCTURES
from graftseg.sharing.graft import Graft, damaged
from graftseg.store.folder import Snapshot
from graftseg.store.records import MAX_THRESHOLD, Expert, family_parents
from graftseg.store.unused import strings_in

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them
_MAX_SUPPORTS = 2048
_TRIAL_TOKENS = 2


def check_records(graft: Graft) -> None:
    """Refuse a file whose records contradict themselves or one another."""
    experts = graft.index.experts
    for index, expert in enumerate(experts):
        try:
            check_spelling(expert.name)
        except GraftsegError as error:
            raise damaged(graft.path, f"{expert.name!r} cannot name an expert") from error
        if fault := next((fault for fault, is_sound in _checks(expert, experts[:index]) if not is_sound), None):
            raise damaged(graft.path, f"'{expert.name}' {fault}")


def _checks(expert: Expert, earlier: Sequence[Expert]) -> Iterator[tuple[str, bool]]:
    """Yield each fault that a record may have, and whether this one is free of it."""
    names, heads = {each.name for each in earlier}, expert.head_names
    family = [*(each for each in earlier if each.family == expert.family), expert]
    referenced = {*expert.stacks_on, expert.replaces, expert.started_from}
    yield "has control characters in its text", not any(map(_CONTROLS.search, strings_in(expert.model_dump())))
    yield "comes twice", expert.name not in names
    yield "names an expert that is not before it", referenced <= {*names, None}
    yield "has too many structures", len(heads) <= MAX_STRUCTURES
    yield "has two structures of one name", len(set(map(name_key, heads))) == len(heads)
    values = {each.value for each in expert.structures if 0 < each.value <= MAX_LABEL_VALUE}
    yield "has label values that repeat or are out of range", len(values) == len(expert.structures)
    yield "has a structure inside itself", not any(map(_is_circular, (expert.parents, family_parents(family))))
    yield "accepts every scan", expert.acceptance.threshold <= MAX_THRESHOLD
    yield "has too many or too distant slices in its plan", expert.plan.is_within_limits
    yield "has a plan that names other structures", expert.plan.named_structures.issubset(heads)


def _is_circular(parents: Mapping[str, str]) -> bool:
    try:
        TopologicalSorter({inner: [outer] for inner, outer in parents.items()}).prepare()
    except CycleError:
        return True
    return False


@contextmanager
def cpu_cache(model: Snapshot) -> Iterator[ModelCache]:
    """Give a cache in which to run the model's networks in float32 on one thread, which is enough to try them."""
    compute = Compute(torch.device("cpu"), torch.float32, 1)
    with compute.in_use(), torch.no_grad():
        yield ModelCache(model, compute)


def check_tensors(expert: Expert, cache: ModelCache, path: Path) -> None:
    """Check that an expert's files hold just the tensors that its record implies, all finite, and that it runs."""
    try:
        spec, weights = cache.spec(expert), cache.tensors(expert.weights)
        with torch.device("meta"):  # so that a record cannot ask for more memory than its tensors take
            blank = build_network(replace(spec, stack=()))
        # The expert stores all but the frozen backbone, whose tensors are not on the meta device.
        stored = {name: each for name, each in blank.state_dict().items() if each.is_meta or name == "gate.text"}
        _expect(weights, stored)
        _check_supports(expert, cache.tensors(expert.acceptance.supports))
        if expert.prototypes:
            prototypes = cache.tensors(expert.prototypes)
            shape = 1 + len(expert.heads), prototypes["prototypes"].shape[1], expert.recipe.decoder.widths[0]
            _expect(prototypes, {"prototypes": _blank(*shape)})
        _run(expert, cache)
    except (SafetensorError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise damaged(path, f"the tensors of '{expert.name}' do not fit it: {cause!r}") from error


def _check_supports(expert: Expert, found: Mapping[str, Tensor]) -> None:
    acceptance, scans = expert.acceptance, min(max(len(found["supports"]), 1), _MAX_SUPPORTS)
    width = acceptance.encoder.architecture.width
    if expert.recipe.router.method != "neighbours":
        _expect(found, {"supports": _blank(scans, width)})
        return
    slices = min(len(found["slices"]), _MAX_SUPPORTS)
    expected = {
        "supports": _blank(scans, width).half(),
        "patients": _blank(scans).long(),
        "slices": _blank(slices, width * (2 if acceptance.pooled_block else 1)).half(),
        "slice_patients": _blank(slices).long(),
        "slice_scans": _blank(slices).long(),
    }
    _expect(found, expected)
    pairs = {(scan, patient) for scan, patient in enumerate(found["patients"].tolist()) if patient >= 0}
    grouped = set(zip(found["slice_scans"].tolist(), found["slice_patients"].tolist(), strict=True))
    if len(pairs) < scans or not pairs <= grouped or found["slice_patients"].min() < 0:
        raise ValueError("its supports are grouped wrongly")


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _expect(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    if odd := found.keys() ^ expected.keys():
        raise ValueError(f"{min(odd)} is {'unexpected' if min(odd) in found else 'missing'}")
    for name, tensor in found.items():
        if (tensor.shape, tensor.dtype) != (expected[name].shape, expected[name].dtype):
            raise ValueError(f"{name} is {tensor.dtype} of shape {list(tensor.shape)}")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} is not finite")


def _run(expert: Expert, cache: ModelCache) -> None:
    """Run the expert's network and its router's encoder on a small blank image."""
    preprocessing, acceptance, method = expert.plan.preprocessing, expert.acceptance, expert.recipe.router.method
    side = _TRIAL_TOKENS * STRIDE
    coordinates = patch_coordinates(_TRIAL_TOKENS, _TRIAL_TOKENS)[None]
    logits = cache.network(expert)(torch.zeros(1, preprocessing.planes, side, side), coordinates)
    supports, encoder = supports_of(expert, cache), cache.encoder(acceptance.encoder)
    features = encode(torch.zeros(1, 3, side, side), encoder, method, acceptance.pooled_block)
    if not (logits.isfinite().all() and math.isfinite(supports.distance(features, supports.metadata).own)):
        raise ValueError("its output is not finite")
    if logits.ndim != 4 + preprocessing.slab:
        raise ValueError("its output does not suit its plan")
