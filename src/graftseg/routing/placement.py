"""Where a new expert goes: its family, what it stacks on, and its structures' names and label values."""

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
from graftseg.routing.router import Match, nearest_to_accept, owners
from graftseg.routing.supports import supports_of
from graftseg.runtime.errors import GraftsegError
from graftseg.store.folder import Snapshot
from graftseg.store.records import Backbone, Expert

MAX_NAME = 64


@dataclass(frozen=True)
class Placement:
    """`relatives` are the family's earlier experts. `names` and `values` follow the data's structures.

    A replacement `succeeds` its expert if their scans are alike, and otherwise serves those that are nearer to it.
    """

    family: str
    relatives: tuple[Expert, ...]
    names: tuple[str, ...]
    values: tuple[int, ...]
    notes: tuple[str, ...]
    succeeds: bool = False

    @property
    def known(self) -> set[str]:
        return {name for expert in self.relatives for name in expert.learned}


def check_spelling(name: str) -> None:
    if not name_key(name) or name != name.strip() or not name.isprintable() or len(name) > MAX_NAME:
        raise GraftsegError(f"{name!r} cannot name an expert. Give up to {MAX_NAME} printable characters.")


def check_name(model: Snapshot, name: str) -> None:
    check_spelling(name)
    if any(expert.name.casefold() == name.casefold() for expert in model.experts):
        raise GraftsegError(
            f"{model.folder} already has an expert '{name}', and experts never change. Choose another name; "
            f"to train that one further, add --replaces {name}."
        )


def latest_in_line(model: Snapshot, name: str) -> Expert:
    """The expert that `--replaces name` means: the last of its successors, or of those that are numbered after it."""
    first = latest = model.expert(name)
    for expert in model.family(first.family):
        is_numbered = re.fullmatch(rf"{re.escape(first.name)}-\d+", expert.name)
        if expert.replaces == latest.name and (expert.succeeds or is_numbered):
            latest = expert
    return latest


def numbered_name(stem: str, taken: Container[str]) -> str:
    """`stem` or else `stem-2`, `stem-3` and so on: the first that is not `taken`, which is in lower case."""
    numbered = (f"{stem[: MAX_NAME - len(f'-{number}')]}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name.casefold() not in taken)


def name_for(model: Snapshot, name: str | None, replaces: str | None) -> str:
    """The new expert's name. Without one, a replacement of `heart` or of `heart-2` is the next of that series."""
    if name is None:
        if replaces is None:
            raise GraftsegError("Give the new expert a --name. Only one that --replaces another needs none.")
        replaced = model.expert(replaces)
        stem = re.sub(r"-\d+$", "", replaced.name) if replaced.replaces else replaced.name
        return numbered_name(stem, {stem.casefold(), *(expert.name.casefold() for expert in model.experts)})
    check_name(model, name)
    return name


def place(
    cache: ModelCache,
    name: str,
    structures: Sequence[datasets.Structure],
    verdicts: Sequence[Sequence[Match]],
    calibration: Calibration,
    extends: Expert | None,
    replaces: Expert | None,
    may_succeed: bool = True,
) -> Placement:
    """`verdicts` are the model's matches for a sample of the new scans, which `calibration` has seen too."""
    model = cache.model
    taken = Counter(nearest.expert.family for matches in verdicts if (nearest := nearest_to_accept(matches)))
    chosen = extends or replaces
    family = chosen.family if chosen else _alike_family(cache, verdicts, calibration) or name
    relatives = model.family(family)
    known = {name_key(s.name): s for expert in relatives for s in expert.structures}
    names = [_name(structure, name, len(structures), replaces) for structure in structures]
    names = [known[name_key(each)].name if name_key(each) in known else each for each in names]
    if len({name_key(each) for each in names}) < len(names):
        raise GraftsegError(f"Two of the structures {', '.join(names)} share a name. Name each with --label.")
    shared = [each for each in names if any(each in expert.learned for expert in relatives)]
    if not replaces and taken[family] == len(verdicts) and shared == names:
        holder = owners(verdicts[0])[names[0]]
        raise GraftsegError(
            f"Family '{family}' already takes these scans and has all their structures, so no mask would "
            f"change. To hand them to a new expert, add --replaces {holder.name}."
        )
    notes = [
        f"'{name}' joins family '{family}'."
        if relatives
        else f"These scans are a new kind: '{name}' starts its own family."
    ]
    notes += [
        f"Family '{other}' accepts {count} of {len(verdicts)} sampled scans too. Each scan goes to the nearer family."
        for other, count in taken.items()
        if other != family
    ]
    succeeds = False
    if replaces:
        is_accepted = _accepts_most(verdicts, {replaces.name})
        succeeds = may_succeed and is_same_source(calibration.supports(), supports_of(replaces, cache), is_accepted)
        notes.append(
            f"These scans are like those of '{replaces.name}', so '{name}' succeeds it on all scans."
            if succeeds
            else f"'{name}' takes over from '{replaces.name}' only on scans that are nearer to these than to its own."
        )
    if shared and not replaces:
        notes.append(f"Earlier experts keep {', '.join(shared)} on the scans that they accept.")
    wished = {each: structure.value for each, structure in zip(names, structures, strict=True)}
    values = label_values(wished, {s.name: s.value for s in known.values()})
    return Placement(family, relatives, tuple(names), values, tuple(notes), succeeds)


def _alike_family(cache: ModelCache, verdicts: Sequence[Sequence[Match]], calibration: Calibration) -> str | None:
    """The nearest family that accepts most of the new scans, and most of whose scans the new expert would accept."""
    nearest = Counter(match.expert.family for matches in verdicts if (match := nearest_to_accept(matches)))
    for family in sorted({match.expert.family: 0 for match in verdicts[0]}, key=lambda family: -nearest[family]):
        experts = cache.model.family(family)
        if _accepts_most(verdicts, {expert.name for expert in experts}):
            shares = (calibration.accepted_share(supports_of(expert, cache)) for expert in experts)
            if any(share is None or share > 0.5 for share in shares):
                return family
    return None


def _accepts_most(verdicts: Sequence[Sequence[Match]], experts: Container[str]) -> bool:
    accepted = sum(any(match.accepts for match in matches if match.expert.name in experts) for matches in verdicts)
    return 2 * accepted > len(verdicts)


def stack_for(model: Snapshot, recipe: Recipe, backbone: Backbone, family: str) -> tuple[str, ...]:
    """The experts whose updates lie frozen under a new one: the latest that fits, and all under that.

    Under a gate they are its rivals instead, so they have to be of its family, and built as it is.
    """

    def build(of: Recipe) -> object:
        return of.gate and (of.gate.encoder, of.backbone.blocks, of.updates.rank, of.decoder)

    everyone = model.family(family) if recipe.gate else model.experts
    scope = {"all": everyone, "family": model.family(family), "none": ()}[recipe.updates.stack]
    fitting = [e for e in scope if e.backbone.weights == backbone.weights and build(e.recipe) == build(recipe)]
    return (*fitting[-1].stacks_on, fitting[-1].name) if fitting else ()


def _name(structure: datasets.Structure, expert: str, count: int, replaces: Expert | None) -> str:
    if structure.name:
        return structure.name
    inherited = {s.mark: s.name for s in replaces.structures} if replaces else {}
    return structure.name_in(inherited) or (expert if count == 1 else f"{expert}_{structure.value}")


def label_values(wished: Mapping[str, int], known: dict[str, int]) -> tuple[int, ...]:
    """A structure keeps its own value where that is free; the others follow the family's highest."""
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
        auxiliaries=tuple(guide.replace(name=name(guide.name)) for guide in expert.auxiliaries),
        parents={name(inner): name(outer) for inner, outer in expert.parents.items()},
        hosts={name(i): tuple(map(name, outers)) for i, outers in expert.hosts.items() if name(i) not in known},
        doubtful=tuple(map(name, expert.doubtful)),
        plan=plan.replace(inference=inference, augmentation=augmentation),
        training=expert.training.replace(validation_dice=keyed(expert.training.validation_dice)),
        adaptation=adaptation and adaptation.replace(estimates=keyed(adaptation.estimates)),
    )
