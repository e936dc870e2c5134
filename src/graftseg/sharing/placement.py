"""Placing imported experts: their names, their families, and their structures' names and label values.

Imported experts start their own families, which take no scan from an older family, so no earlier mask changes. They
join a family only if the user asks, or if it has one of their dependencies. Then they only add to its maps.
"""

from collections.abc import Sequence

from graftseg.config.preprocessing import MAX_SLICE_PX
from graftseg.labels.hierarchy import ancestors
from graftseg.routing.placement import check_spelling, numbered_name, renamed_for_family
from graftseg.runtime.errors import GraftsegError
from graftseg.sharing.card import modality
from graftseg.store.folder import Snapshot
from graftseg.store.records import Expert, family_parents, structure_names
from graftseg.transforms.preprocessing import reads_same_scans

_SIZE_LEEWAY = 3  # a family accepts scans that are larger, and less square, than any that it learned


def same_expert(expert: Expert, among: Sequence[Expert]) -> Expert | None:
    """Find the expert with the same weights, under whichever name."""
    return next((each for each in among if each.weights.sha256 == expert.weights.sha256), None)


def place_imported(
    imported: Sequence[Expert], model: Snapshot, name: str | None, extends: str | None
) -> tuple[list[Expert], list[str]]:
    """Return new records for the imported experts that the model lacks, and notes for the user.

    The last imported expert is called `name`, and joins the family of `extends`, where those are given.
    """
    # Experts that share a gate run in the newest one's pass, so adding one to an old gate would change old masks.
    existing = {e.name: found for e in imported if (found := same_expert(e, model.experts)) and not found.recipe.gate}
    new = [expert for expert in imported if expert.name not in existing]
    names = _names([expert.name for expert in new], model, name)
    notes = [f"It depends on '{each.name}', which the model has already." for each in existing.values()]
    notes += [
        f"The name '{old}' is taken, so that expert is '{now}' here."
        for old, now in names.items()
        if now not in (old, name)
    ]
    # Only `--replaces` hands structures over, so none of the model's own experts is replaced.
    replaceable, names = dict(names), names | {old: each.name for old, each in existing.items()}
    records: dict[str, Expert] = {}
    for old_family in dict.fromkeys(expert.family for expert in new):
        group = [expert for expert in new if expert.family == old_family]
        asked = model.expert(extends) if extends and old_family == new[-1].family else None
        present = (existing[e.name] for e in imported if e.family == old_family and e.name in existing)
        relative = asked or next(present, None)
        if relative and (obstacle := _obstacle(group, model.family(relative.family))):
            refusal = f"'{names[group[-1].name]}' cannot join family '{relative.family}', since {obstacle}."
            if asked:
                raise GraftsegError(f"{refusal} Leave --extends out, and it starts its own.")
            notes.append(refusal)
            relative = None
        family = relative.family if relative else names[group[0].name]
        relatives = list(model.family(family)) if relative else []
        for expert in group:
            placed = renamed_for_family(expert, relatives).replace(
                name=names[expert.name],
                family=family,
                stacks_on=tuple(names[each] for each in expert.stacks_on),
                replaces=expert.replaces and replaceable.get(expert.replaces),
                acceptance=expert.acceptance.replace(margin=None) if model.experts else expert.acceptance,
            )
            if placed.adaptation and placed.started_from:
                placed = placed.replace(adaptation=placed.adaptation.replace(started_from=names[placed.started_from]))
            notes += _notes(expert, placed, relatives)
            relatives.append(records.setdefault(expert.name, placed))
    return [records[expert.name] for expert in new], notes


def _names(wished: Sequence[str], model: Snapshot, given: str | None) -> dict[str, str]:
    """Map each name to a free one, numbered if need be. The last expert was asked for, and so goes first."""
    taken = {name.casefold() for expert in model.experts for name in (expert.name, expert.family)}
    if given is not None:
        check_spelling(given)
        if given.casefold() in taken:
            raise GraftsegError(f"{model.folder} already has an expert '{given}'. Choose another --name.")
    names: dict[str, str] = {}
    for old in wished[::-1]:
        names[old] = numbered_name(given if given and not names else old, taken)
        taken.add(names[old].casefold())
    return names


def _obstacle(group: Sequence[Expert], family: Sequence[Expert]) -> str | None:
    """Return the reason why these experts would change the family's maps by joining it, or None if they would not."""
    relatives = list(family)
    for expert in group:
        if not reads_same_scans(expert.plan.preprocessing, family[0].plan.preprocessing):
            kinds = (
                f"{modality(each)} of {each.plan.preprocessing.channels} channel(s)" for each in (expert, family[0])
            )
            return "it takes {}, and the family {}".format(*kinds)
        widest_mm = max((r.high for each in family if (r := each.acceptance.sizes_mm.get("field_of_view"))), default=0)
        if (pixel_mm := expert.plan.preprocessing.pixel_mm) and widest_mm / pixel_mm > MAX_SLICE_PX / _SIZE_LEEWAY:
            return f"its pixels of {pixel_mm:g} mm are too fine for the family's scans"
        known, parents = structure_names(relatives), family_parents(relatives)
        relatives.append(placed := renamed_for_family(expert, relatives))
        for inner, outer in placed.parents.items():
            is_free = inner not in parents and not {inner, outer} <= known and inner not in ancestors(outer, parents)
            if parents.get(inner) != outer and not is_free:
                return f"it has '{inner}' inside '{outer}', and the family has not"
            parents[inner] = outer
    return None


def _notes(expert: Expert, placed: Expert, relatives: Sequence[Expert]) -> list[str]:
    notes = [f"'{placed.name}' {'joins' if relatives else 'starts'} family '{placed.family}'."]
    if not placed.replaces and (shared := [s.name for s in placed.structures if s.name in structure_names(relatives)]):
        notes.append(f"Earlier experts keep {', '.join(shared)} on the scans that they accept.")
    pairs = zip(expert.structures, placed.structures, strict=True)
    if moved := [f"{now.name} is {now.value} (it was {then.value})" for then, now in pairs if now.value != then.value]:
        notes.append(f"In this family's maps, {', '.join(moved)}.")
    return notes
