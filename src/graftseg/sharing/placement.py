"""Where imported experts go: their names, their families, and their structures' names and label values.

They found families of their own, and yield to every older family, so no scan that had a mask gets another. They
join a family only if asked to, or if it has an expert that they came with. Then they only add to its maps.
"""

from collections.abc import Sequence

from graftseg.config.preprocessing import MAX_SLICE_PX
from graftseg.labels.hierarchy import ancestors
from graftseg.routing.placement import check_spelling, numbered_name, renamed_for_family
from graftseg.runtime.errors import GraftsegError
from graftseg.sharing.card import modality
from graftseg.store.folder import Snapshot
from graftseg.store.records import Expert, family_parents
from graftseg.transforms.preprocessing import reads_alike

_LEEWAY = 3  # a family accepts scans that are larger, and less square, than any that it learned


def twin(expert: Expert, among: Sequence[Expert]) -> Expert | None:
    """The same expert, under whichever name."""
    return next((each for each in among if each.weights.sha256 == expert.weights.sha256), None)


def settle(
    arrivals: Sequence[Expert], model: Snapshot, name: str | None, extends: str | None
) -> tuple[list[Expert], list[str]]:
    """The records of those that the model lacks, and what to tell the user. The last arrival is to be called `name`."""
    # All who share a gate run in the newest one's pass, so a newcomer at an old gate would change old masks.
    twins = {e.name: found for e in arrivals if (found := twin(e, model.experts)) and not found.recipe.gate}
    new = [expert for expert in arrivals if expert.name not in twins]
    names = _names([expert.name for expert in new], model, name)
    notes = [f"It depends on '{each.name}', which the model has already." for each in twins.values()]
    notes += [
        f"The name '{old}' is taken, so that expert is '{now}' here."
        for old, now in names.items()
        if now not in (old, name)
    ]
    # Only `--replaces` hands structures over, so none of the model's own experts is replaced.
    replaceable, names = dict(names), names | {old: each.name for old, each in twins.items()}
    settled: dict[str, Expert] = {}
    for home in dict.fromkeys(expert.family for expert in new):
        group = [expert for expert in new if expert.family == home]
        asked = model.expert(extends) if extends and home == new[-1].family else None
        host = asked or next((twins[e.name] for e in arrivals if e.family == home and e.name in twins), None)
        if host and (obstacle := _obstacle(group, model.family(host.family))):
            refusal = f"'{names[group[-1].name]}' cannot join family '{host.family}', since {obstacle}."
            if asked:
                raise GraftsegError(f"{refusal} Leave --extends out, and it founds its own.")
            notes.append(refusal)
            host = None
        family, members = (host.family, [*model.family(host.family)]) if host else (names[group[0].name], [])
        for expert in group:
            origin = expert.adaptation and expert.adaptation.started_from
            placed = renamed_for_family(expert, members).replace(
                name=names[expert.name],
                family=family,
                stacks_on=tuple(names[each] for each in expert.stacks_on),
                replaces=expert.replaces and replaceable.get(expert.replaces),
                acceptance=expert.acceptance.replace(**({"margin": None} if model.experts else {})),
            )
            if origin and placed.adaptation:
                placed = placed.replace(adaptation=placed.adaptation.replace(started_from=names[origin]))
            notes += _notes(expert, placed, members)
            members.append(settled.setdefault(expert.name, placed))
    return [settled[expert.name] for expert in new], notes


def _names(wished: Sequence[str], model: Snapshot, given: str | None) -> dict[str, str]:
    """A name that is taken gets a number. The last expert chooses first, since it is the one that was asked for."""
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
    """Why the family's maps would not stay as they are with these in it, if so."""
    members = list(family)
    for expert in group:
        if not reads_alike(expert.plan.preprocessing, family[0].plan.preprocessing):
            kinds = (
                f"{modality(each)} of {each.plan.preprocessing.channels} channel(s)" for each in (expert, family[0])
            )
            return "it takes {}, and the family {}".format(*kinds)
        widest_mm = max((r.high for each in family if (r := each.acceptance.sizes_mm.get("field_of_view"))), default=0)
        if (pixel_mm := expert.plan.preprocessing.pixel_mm) and widest_mm / pixel_mm > MAX_SLICE_PX / _LEEWAY:
            return f"its pixels of {pixel_mm:g} mm are too fine for the family's scans"
        known, parents = {s.name for each in members for s in each.structures}, family_parents(members)
        members.append(placed := renamed_for_family(expert, members))
        for inner, outer in placed.parents.items():
            is_free = inner not in parents and not {inner, outer} <= known and inner not in ancestors(outer, parents)
            if parents.get(inner) != outer and not is_free:
                return f"it has '{inner}' inside '{outer}', and the family has not"
            parents[inner] = outer
    return None


def _notes(expert: Expert, placed: Expert, members: Sequence[Expert]) -> list[str]:
    notes = [f"'{placed.name}' {'joins' if members else 'founds'} family '{placed.family}'."]
    known = {s.name for each in members for s in each.structures}
    if not placed.replaces and (shared := [s.name for s in placed.structures if s.name in known]):
        notes.append(f"Earlier experts keep {', '.join(shared)} on the scans that they accept.")
    pairs = zip(expert.structures, placed.structures, strict=True)
    if moved := [f"{now.name} is {now.value} (it was {then.value})" for then, now in pairs if now.value != then.value]:
        notes.append(f"In this family's maps, {', '.join(moved)}.")
    return notes
