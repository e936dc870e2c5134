"""The passes through a backbone that a scan needs: one for each expert, but one for all that share a gate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graftseg.inference.segmenting import LoadedExpert
from graftseg.networks.cache import ModelCache
from graftseg.networks.segmenter import SharedPass
from graftseg.store.records import Expert, Structure


@dataclass(frozen=True)
class Pass:
    """`newest`'s backbone runs, under the decoders of `members`."""

    newest: Expert
    members: Sequence[Expert]

    def load(self, owners: Mapping[str, Expert], parents: Mapping[str, str], cache: ModelCache) -> LoadedExpert:
        """In a shared pass, all heads compete for each voxel (Eq. 1). Each structure gets its owner's head."""
        if [member.name for member in self.members] == [self.newest.name]:
            return LoadedExpert.of(self.newest, cache)
        heads: dict[str, tuple[Expert, Structure]] = {}
        for member in self.members:
            for head in member.heads:
                if head.name not in heads or owners.get(head.name) is member:
                    heads[head.name] = member, head
        chosen = [[i for i, head in enumerate(m.heads) if heads[head.name][0] is m] for m in self.members]
        decoders = [(cache.network(member), own) for member, own in zip(self.members, chosen, strict=True)]
        structures = [member.heads[i] for member, own in zip(self.members, chosen, strict=True) for i in own]
        network = SharedPass(cache.network(self.newest), decoders)
        # An earlier member may tell left from right.
        plan = self.newest.plan.replace(augmentation=self.newest.plan.augmentation.replace(mirror=False))
        return LoadedExpert(network, plan, structures, parents, cache.compute)


def passes(experts: Sequence[Expert], candidates: Sequence[Expert]) -> list[Pass]:
    """A gated expert runs in the pass of the newest candidate that joined its gate, whichever are asked for."""
    groups: dict[str, tuple[Expert, list[Expert]]] = {}
    for expert in experts:
        joined = [other for other in candidates if other.recipe.gate and expert.name in other.stacks_on]
        newest = [expert, *joined][-1]
        groups.setdefault(newest.name, (newest, []))[1].append(expert)
    return [Pass(newest, members) for newest, members in groups.values()]
