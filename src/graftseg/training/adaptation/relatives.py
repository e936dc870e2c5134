"""How an adapted expert stands to a family: whom it takes over from, and what its structures lie in."""

from collections.abc import Sequence

from graftseg.config.budget import Budget
from graftseg.inference.segmenting import segment
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Expert
from graftseg.training.adaptation.target import Glimpse, Target
from graftseg.training.hierarchy import Kinship
from graftseg.training.pseudo_labels.predictions import Proposer
from graftseg.transforms.label_codes import Coded

_MOST_COMPARED = 8


def handing_over(start: Expert | None, replaces: Expert | None, glimpses: Sequence[Glimpse]) -> Expert | None:
    """The expert whose family the new one joins, to take over from it.

    That which it starts from is one only if its family takes some of the target's scans. Otherwise they are another
    kind, on which the family's other experts must not draw.
    """
    if replaces:
        for each in glimpses:
            if not next(match.distance for match in each.verdict if match.expert.name == replaces.name):
                raise GraftsegError(f"{each.case.images[0]}: '{replaces.name}' cannot read this scan, or hand it over.")
        return replaces
    takers = {match.expert.family for each in glimpses for match in each.verdict if match.accepts}
    return start if start and start.family in takers else None


def compare_with_family(
    target: Target, network: Segmenter, proposer: Proposer, kinship: Kinship, budget: Budget
) -> None:
    """Nesting in a family's earlier structures shows only now that the new ones can be drawn on its scans."""
    own = [head for head in proposer.heads if not head.is_guide]
    for case, scan in target.scans([]) if kinship.wants_more else ():
        drawn = segment(scan, network, proposer.view, proposer.heads, proposer.parents, proposer.compute).indices
        kinship.add(case, scan, Coded.plain(drawn * (drawn <= len(own)), [True] * len(own)))
        if not kinship.wants_more or budget.left_s < 0 or case == target.cases[:_MOST_COMPARED][-1]:
            return
