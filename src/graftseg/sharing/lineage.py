"""The dependencies between experts, and how their records are updated when one is left out."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from graftseg.labels.hierarchy import ancestors
from graftseg.store.records import Expert, family_hosts, family_parents


def dependencies(expert: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """Return the experts that this one stacks on or takes auxiliary labels from, directly or not, oldest first."""
    earlier, needed = _before(expert, experts), {expert.name}
    for each in (expert, *earlier[::-1]):
        if each.name in needed:
            needed |= {*each.stacks_on, *_auxiliary_sources(each, experts)}
    return [each for each in earlier if each.name in needed]


def _before(expert: Expert, experts: Sequence[Expert]) -> list[Expert]:
    return list(takewhile(lambda each: each.name != expert.name, experts))


def _auxiliary_sources(expert: Expert, experts: Sequence[Expert]) -> list[str]:
    """Name an earlier expert that segments each auxiliary label: one that is stacked on anyway, or else the oldest."""
    relatives = [each for each in _before(expert, experts) if each.family == expert.family]
    relatives.sort(key=lambda each: each.name not in expert.stacks_on)
    sources = {structure.name: each.name for each in relatives[::-1] for structure in each.structures}
    return [sources[each.name] for each in expert.auxiliaries if each.name in sources]


def descendants(expert: Expert, experts: Sequence[Expert]) -> tuple[str, ...]:
    """Name the experts that started from this one's weights, directly or not."""
    origins = {each.name: origin for each in experts if (origin := each.started_from or each.replaces)}
    return tuple(name for name in origins if expert.name in ancestors(name, origins))


def without(removed: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """Return the other experts, none of which may depend on the removed one.

    They route and segment as before. Their records no longer name the removed expert or the structures that only it
    had, so those names are free for a later expert.
    """
    family = [each for each in experts if each.family == removed.family]
    relatives = [each for each in family if each.name != removed.name]
    lost = set(removed.head_names).difference(*(each.head_names for each in relatives))
    # Replacements of one expert take over from one another. The oldest in each family takes that expert's role.
    substitutes = {each.family: each.name for each in experts[::-1] if each.replaces == removed.name}
    kept = []
    for expert in (each for each in experts if each.name != removed.name):
        changes: dict[str, object] = {}
        if expert.replaces == removed.name:
            substitute = substitutes[expert.family]
            changes["replaces"] = removed.replaces or (None if substitute == expert.name else substitute)
            changes["succeeds"] = expert.succeeds and removed.succeeds
        if expert.adaptation and expert.started_from == removed.name:
            changes["adaptation"] = expert.adaptation.replace(started_from=removed.started_from or removed.replaces)
        if expert.family == removed.family:
            changes |= {"family": relatives[0].name} | _nesting(expert, family, lost)
        kept.append(expert.replace(**changes))
    return kept


def _nesting(expert: Expert, family: Sequence[Expert], lost: set[str]) -> dict[str, object]:
    """Return an expert's new `parents` and `hosts`. What lay in a lost structure now lies in the one around that."""
    all_parents, all_hosts = family_parents(family), family_hosts(family)

    def bridged(through: Mapping[str, str]) -> dict[str, str]:
        chains = {inner: ancestors(inner, through) for inner in expert.parents if inner not in lost}
        return {inner: outers[0] for inner, chain in chains.items() if (outers := [n for n in chain if n not in lost])}

    def among_heads(parents: Mapping[str, str]) -> list[set[str]]:
        return [set(ancestors(name, parents)).intersection(expert.head_names) for name in expert.head_names]

    parents = bridged(all_parents)
    if among_heads(parents) != among_heads(expert.parents):  # that would change the expert's own masks
        parents = bridged(expert.parents)
    orphans = (inner for inner in expert.parents if inner not in parents)
    around = {inner: all_hosts.get(ancestors(inner, all_parents)[-1], ()) for inner in orphans} | expert.hosts
    hosts = {inner: tuple(n for n in outers if n not in lost) for inner, outers in around.items() if inner not in lost}
    return {"parents": parents, "hosts": {inner: outers for inner, outers in hosts.items() if outers}}


def with_dependencies(expert: Expert, experts: Sequence[Expert]) -> list[Expert]:
    """Return the expert's dependencies and then the expert, with records that name no other expert."""
    needed = {each.name for each in (*dependencies(expert, experts), expert)}
    kept = list(experts)
    for index in reversed(range(len(kept))):
        if kept[index].name not in needed:
            kept = without(kept[index], kept)
    return kept
