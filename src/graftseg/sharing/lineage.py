"""What ties experts to one another, and how the ties are mended when some are left out."""

from collections.abc import Mapping, Sequence

from graftseg.labels.hierarchy import ancestors
from graftseg.store.records import Expert, family_hosts, family_parents


def dependencies(expert: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """Those that it stacks on or is guided by, directly or not, oldest first."""
    earlier = experts[: [each.name for each in experts].index(expert.name)]
    needed = {expert.name}
    for each in (expert, *earlier[::-1]):
        if each.name in needed:
            needed |= {*each.stacks_on, *_guiding(each, experts)}
    return [each for each in earlier if each.name in needed]


def _guiding(expert: Expert, experts: Sequence[Expert]) -> list[str]:
    """For each guide, an earlier relative that draws it: one that is under the expert anyway, or else the oldest."""
    earlier = experts[: [each.name for each in experts].index(expert.name)]
    relatives = [each for each in earlier if each.family == expert.family]
    relatives.sort(key=lambda each: each.name not in expert.stacks_on)
    segmentation = (
        [e.name for e in relatives if any(s.name == guide.name for s in e.structures)] for guide in expert.auxiliaries
    )
    return [names[0] for names in segmentation if names]


def heirs(expert: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """Those that started from its weights, directly or not."""
    origins = {each.name: origin for each in experts if (origin := _origin(each))}
    return [each for each in experts if expert.name in ancestors(each.name, origins)]


def _origin(expert: Expert) -> str | None:
    return (expert.adaptation and expert.adaptation.started_from) or expert.replaces


def without(gone: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """The others, of which none may depend on it. They draw and route as before, and name nothing that left with it.

    So its name, and those of its structures, are free for a later expert.
    """
    family = [each for each in experts if each.family == gone.family]
    relatives = [each for each in family if each.name != gone.name]
    lost = {head.name for head in gone.heads} - {head.name for each in relatives for head in each.heads}
    # Replacements of one expert take over from one another. With it gone, the oldest in each family stands in.
    stand_ins = {each.family: each.name for each in experts[::-1] if each.replaces == gone.name}
    kept = []
    for expert in (each for each in experts if each.name != gone.name):
        changes: dict[str, object] = {}
        if expert.replaces == gone.name:
            stand_in = stand_ins[expert.family]
            changes["replaces"] = gone.replaces or (None if stand_in == expert.name else stand_in)
            changes["succeeds"] = expert.succeeds and gone.succeeds
        if expert.adaptation and expert.adaptation.started_from == gone.name:
            changes["adaptation"] = expert.adaptation.replace(started_from=_origin(gone))
        if expert.family == gone.family:
            changes |= {"family": relatives[0].name} | _nesting(expert, family, lost)
        kept.append(expert.replace(**changes))
    return kept


def _nesting(expert: Expert, family: Sequence[Expert], lost: set[str]) -> dict[str, object]:
    """Its `parents` and `hosts`. What lay in a lost structure now lies in whatever was around that."""
    settled, hosted = family_parents(family), family_hosts(family)

    def bridged(through: Mapping[str, str]) -> dict[str, str]:
        chains = {inner: ancestors(inner, through) for inner in expert.parents if inner not in lost}
        return {inner: outers[0] for inner, chain in chains.items() if (outers := [n for n in chain if n not in lost])}

    def among_heads(parents: Mapping[str, str]) -> list[set[str]]:
        names = [head.name for head in expert.heads]
        return [set(ancestors(name, parents)).intersection(names) for name in names]

    parents = bridged(settled)
    if among_heads(parents) != among_heads(expert.parents):  # that would change its own masks
        parents = bridged(expert.parents)
    orphans = (inner for inner in expert.parents if inner not in parents)
    around = {inner: hosted.get(ancestors(inner, settled)[-1], ()) for inner in orphans} | expert.hosts
    hosts = {inner: tuple(n for n in outers if n not in lost) for inner, outers in around.items() if inner not in lost}
    return {"parents": parents, "hosts": {inner: outers for inner, outers in hosts.items() if outers}}


def with_dependencies(expert: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """A model of its own: what the expert depends on, and then the expert."""
    needed = {each.name for each in (*dependencies(expert, experts), expert)}
    kept = list(experts)
    for place in reversed(range(len(kept))):
        if kept[place].name not in needed:
            kept = without(kept[place], kept)
    return kept
