"""Placing a new expert: its name, its family, what it stacks on, and its structures' names and label values."""

import itertools
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from graftseg import datasets
from graftseg.config.recipe import Recipe
from graftseg.labels.names import name_key
from graftseg.networks.cache import ModelCache
from graftseg.routing.calibration import Calibration
from graftseg.routing.comparison import is_same_source
from graftseg.routing.matching import Match, nearest_to_accept, owners
from graftseg.routing.supports import supports_of
from graftseg.runtime.errors import GraftsegError
from graftseg.store.folder import Snapshot
from graftseg.store.records import Backbone, Expert

MAX_NAME = 64


@dataclass(frozen=True)
class Placement:
    """A new expert's family, and its structures' `names` and label `values` there, in the order of the data.

    `relatives` are the family's earlier experts, and `notes` tell the user what was decided. A replacement `succeeds`
    its expert if their scans are alike. Otherwise it serves only the scans that are nearer to it.
    """

    family: str
    relatives: tuple[Expert, ...]
    names: tuple[str, ...]
    values: tuple[int, ...]
    notes: tuple[str, ...]
    succeeds: bool = False

    @property
    def known(self) -> set[str]:
        """The names of the structures that the family has learned already."""
        return {name for expert in self.relatives for name in expert.learned}


def check_spelling(name: str) -> None:
    """Refuse a name that no expert can have."""
    if not name_key(name) or name != name.strip() or not name.isprintable() or len(name) > MAX_NAME:
        raise GraftsegError(f"{name!r} cannot name an expert. Give up to {MAX_NAME} printable characters.")


def latest_in_line(model: Snapshot, name: str) -> Expert:
    """Return the expert that `--replaces name` means: its last successor, or the last one numbered after it."""
    first = latest = model.expert(name)
    for expert in model.family(first.family):
        is_numbered = re.fullmatch(rf"{re.escape(first.name)}-\d+", expert.name)
        if expert.replaces == latest.name and (expert.succeeds or is_numbered):
            latest = expert
    return latest


def numbered_name(stem: str, taken: Container[str]) -> str:
    """Return the first of `stem`, `stem-2`, `stem-3` and so on that is not among the case-folded names `taken`."""
    numbered = (f"{stem[: MAX_NAME - len(f'-{number}')]}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name.casefold() not in taken)


def name_for(model: Snapshot, name: str | None, replaces: str | None) -> str:
    """Check and return the new expert's name. By default, a replacement of `heart` or `heart-2` is numbered next."""
    taken = {expert.name.casefold() for expert in model.experts}
    if name is None:
        if replaces is None:
            raise GraftsegError("Give the new expert a --name. Only one that --replaces another needs none.")
        replaced = model.expert(replaces)
        stem = re.sub(r"-\d+$", "", replaced.name) if replaced.replaces else replaced.name
        return numbered_name(stem, {stem.casefold(), *taken})
    check_spelling(name)
    if name.casefold() in taken:
        raise GraftsegError(
            f"{model.folder} already has an expert '{name}', and experts never change. Choose another name; "
            f"to train that one further, add --replaces {name}."
        )
    return name


def place(
    cache: ModelCache,
    name: str,
    structures: Sequence[datasets.Structure],
    matches: Sequence[Sequence[Match]],
    calibration: Calibration,
    extends: Expert | None,
    replaces: Expert | None,
    may_succeed: bool = True,
) -> Placement:
    """Choose the new expert's family, and name and number its structures.

    `matches` has, for each of a sample of the new scans, its match with every expert. `calibration` has seen the same
    scans. Without `may_succeed`, a replacement only ever takes the scans that are nearer to it.
    """
    taken = Counter(nearest.expert.family for each in matches if (nearest := nearest_to_accept(each)))
    chosen = extends or replaces
    family = chosen.family if chosen else _alike_family(cache, matches, taken, calibration) or name
    relatives = cache.model.family(family)
    known = {name_key(s.name): s for expert in relatives for s in expert.structures}
    names = [_name(structure, name, len(structures), replaces) for structure in structures]
    names = [known[name_key(each)].name if name_key(each) in known else each for each in names]
    if len({name_key(each) for each in names}) < len(names):
        raise GraftsegError(f"Two of the structures {', '.join(names)} share a name. Name each with --label.")
    shared = [each for each in names if any(each in expert.learned for expert in relatives)]
    if not replaces and taken[family] == len(matches) and shared == names:
        holder = owners(matches[0])[names[0]]
        raise GraftsegError(
            f"Family '{family}' already segments all these structures on such scans, so no mask would change. "
            f"To train further, add --replaces {holder.name}."
        )
    notes = [f"'{name}' joins family '{family}'."]
    if not relatives:
        notes = [f"These scans are a new kind: '{name}' starts its own family."]
    notes += [
        f"Family '{other}' accepts {count} of {len(matches)} sampled scans too. Each scan goes to the nearer family."
        for other, count in taken.items()
        if other != family
    ]
    succeeds = False
    if replaces:
        is_accepted = _accepts_most(matches, {replaces.name})
        succeeds = may_succeed and is_same_source(calibration.supports(), supports_of(replaces, cache), is_accepted)
        notes.append(
            f"These scans are like those of '{replaces.name}', so '{name}' takes over from it on all scans."
            if succeeds
            else f"'{name}' takes over from '{replaces.name}' only on scans that are nearer to these than to its own."
        )
    if shared and not replaces:
        notes.append(f"Earlier experts keep {', '.join(shared)} on the scans that they accept.")
    wished = {each: structure.value for each, structure in zip(names, structures, strict=True)}
    values = label_values(wished, {s.name: s.value for s in known.values()})
    return Placement(family, relatives, tuple(names), values, tuple(notes), succeeds)


def _alike_family(
    cache: ModelCache, matches: Sequence[Sequence[Match]], taken: Counter[str], calibration: Calibration
) -> str | None:
    """Return a family that accepts most of the new scans, and most of whose scans the new expert would accept.

    Families are tried in order of how many of the new scans they have `taken`.
    """
    for family in sorted(dict.fromkeys(expert.family for expert in cache.model.experts), key=lambda each: -taken[each]):
        experts = cache.model.family(family)
        if _accepts_most(matches, {expert.name for expert in experts}):
            shares = (calibration.accepted_share(supports_of(expert, cache)) for expert in experts)
            if any(share is None or share > 0.5 for share in shares):
                return family
    return None


def _accepts_most(matches: Sequence[Sequence[Match]], experts: Container[str]) -> bool:
    accepted = sum(any(match.accepts for match in each if match.expert.name in experts) for each in matches)
    return 2 * accepted > len(matches)


def stack_for(model: Snapshot, recipe: Recipe, backbone: Backbone, family: str) -> tuple[str, ...]:
    """Return the experts whose LoRA updates lie frozen under a new one: the latest that fits, and all under that.

    With a gate, the new expert shares a pass with them instead. They then have to be of its family, and built alike.
    """

    def architecture(of: Recipe) -> object:
        return of.gate and (of.gate.encoder, of.backbone.blocks, of.updates.rank, of.decoder)

    eligible = model.family(family) if recipe.gate else model.experts
    scope = {"all": eligible, "family": model.family(family), "none": ()}[recipe.updates.stack]
    fitting = [
        e for e in scope if e.backbone.weights == backbone.weights and architecture(e.recipe) == architecture(recipe)
    ]
    return (*fitting[-1].stacks_on, fitting[-1].name) if fitting else ()


def _name(structure: datasets.Structure, expert: str, count: int, replaces: Expert | None) -> str:
    """Name one of `count` structures: as the data does, as the replaced expert did, or after the new expert."""
    if structure.name:
        return structure.name
    inherited = {s.mark: s.name for s in replaces.structures} if replaces else {}
    return structure.name_in(inherited) or (expert if count == 1 else f"{expert}_{structure.value}")


def label_values(wished: Mapping[str, int], known: dict[str, int]) -> tuple[int, ...]:
    """Return each structure's label value: its `known` one, else its `wished` one if that is free, else a new one."""
    values = {name: value for name, value in wished.items() if value not in known.values()} | known
    spare = itertools.count(max(values.values()) + 1)
    return tuple(values.get(name) or next(spare) for name in wished)


def renamed_for_family(expert: Expert, family: Sequence[Expert]) -> Expert:
    """Return the expert with the family's spelling of its structures, and with label values that fit in."""
    spelt = {name_key(head.name): head.name for each in family[::-1] for head in each.heads}
    known = {s.name: s.value for each in family for s in each.structures}

    def name(given: str) -> str:
        return spelt.get(name_key(given), given)

    def keyed(by_name: Mapping[str, object]) -> dict[str, object]:
        return {name(given): value for given, value in by_name.items()}

    values = label_values({name(s.name): s.value for s in expert.structures}, known)
    plan, inference, adaptation = expert.plan, expert.plan.inference, expert.adaptation
    inference = inference.replace(
        roi=inference.roi and inference.roi.replace(frame=tuple(map(name, inference.roi.frame))),
        normalising_organ=inference.normalising_organ and name(inference.normalising_organ),
    )
    augmentation = plan.augmentation.replace(synthetic_lesions=tuple(map(name, plan.augmentation.synthetic_lesions)))
    return expert.replace(
        structures=tuple(
            s.replace(name=name(s.name), value=value) for s, value in zip(expert.structures, values, strict=True)
        ),
        auxiliaries=tuple(auxiliary.replace(name=name(auxiliary.name)) for auxiliary in expert.auxiliaries),
        parents={name(inner): name(outer) for inner, outer in expert.parents.items()},
        hosts={name(i): tuple(map(name, outers)) for i, outers in expert.hosts.items() if name(i) not in known},
        doubtful=tuple(map(name, expert.doubtful)),
        plan=plan.replace(inference=inference, augmentation=augmentation),
        training=expert.training.replace(validation_dice=keyed(expert.training.validation_dice)),
        adaptation=adaptation and adaptation.replace(estimates=keyed(adaptation.estimates)),
    )
