"""The forward passes through a backbone that a scan needs: one for each expert, but one for all that share a gate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graftseg.inference.segmenting import LoadedExpert
from graftseg.networks.cache import ModelCache
from graftseg.networks.segmenter import SharedPass
from graftseg.store.records import Expert


@dataclass(frozen=True)
class ForwardPass:
    """One pass through the backbone of `newest`, whose features go to the decoders of all `experts`."""

    newest: Expert
    experts: Sequence[Expert]

    def load(self, owners: Mapping[str, Expert], parents: Mapping[str, str], cache: ModelCache) -> LoadedExpert:
        """Load the network. In a shared pass the heads compete for a voxel (Eq. 1), one from each structure's owner."""
        if [expert.name for expert in self.experts] == [self.newest.name]:
            return LoadedExpert.of(self.newest, cache)
        source: dict[str, Expert] = {}
        for expert in self.experts:
            for head in expert.heads:
                if head.name not in source or owners.get(head.name) is expert:
                    source[head.name] = expert
        chosen = [(e, [i for i, head in enumerate(e.heads) if source[head.name] is e]) for e in self.experts]
        network = SharedPass(cache.network(self.newest), [(cache.network(expert), own) for expert, own in chosen])
        heads = [expert.heads[index] for expert, own in chosen for index in own]
        # An earlier expert may tell left from right, so nothing is mirrored.
        plan = self.newest.plan.replace(augmentation=self.newest.plan.augmentation.replace(mirror=False))
        return LoadedExpert(network, plan, heads, parents, cache.compute)


def forward_passes(experts: Sequence[Expert], candidates: Sequence[Expert]) -> list[ForwardPass]:
    """Group the experts into passes. Experts that share a gate run together, on the backbone of the newest of them."""
    groups: dict[str, tuple[Expert, list[Expert]]] = {}
    for expert in experts:
        joined = [other for other in candidates if other.recipe.gate and expert.name in other.stacks_on]
        newest = [expert, *joined][-1]
        groups.setdefault(newest.name, (newest, []))[1].append(expert)
    return [ForwardPass(*group) for group in groups.values()]
